// Keys by which a call is known again: where it is made, and with what.
#pragma once

#include <pybind11/pybind11.h>
// After Python.h.
#include <frameobject.h>

#include <string>

namespace commcheck::guard {

namespace py = pybind11;

inline int last_instruction(PyFrameObject* frame) {
#if PY_VERSION_HEX >= 0x030B0000
  return PyFrame_GetLasti(frame);
#else
  return frame->f_lasti;
#endif
}

// The key of the stack has this much for each frame.
constexpr size_t kBytesPerFrame = 2 * sizeof(int64_t);

// The code and instruction of each frame from `depth` above the caller's up to the first that is
// the user's, and of one more. `is_users` maps file names. The key holds addresses, so whoever
// keeps it must keep the code alive. If the thread has no such frame, the walk goes on at the
// frame that `outer_frame()` returns, unless either is None.
std::string stack_key(int depth, py::handle is_users, py::handle outer_frame);

class Signer {
 public:
  // Objects of the class `ignored` make no difference to a signature.
  Signer(py::object is_users, py::type tensor, py::type ignored, py::object outer_frame);

  // Equal for calls from the same place with equal integers, and tensors of equal dtype, shape and
  // strides, in lists or not. None if there are other facts, or very many.
  py::object sign(const py::args& facts) const;

 private:
  bool append(std::string& key, py::handle fact) const;
  bool append_tensor(std::string& key, py::handle tensor) const;

  py::object is_users_, outer_frame_;
  py::type tensor_, ignored_;
  py::object dtype_, shape_, stride_;  // names
};

}  // namespace commcheck::guard
