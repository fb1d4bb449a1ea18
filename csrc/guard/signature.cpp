#include "guard/signature.h"

#include <utility>

namespace commcheck::guard {
namespace {

constexpr size_t kMostFrames = 100;
constexpr size_t kLongestKey = 8192;

// Each fact begins with its kind, so that different facts never run together alike.
enum Tag : char { kNone, kInteger, kList, kTensor };

void put(std::string& key, int64_t word) {
  key.append(reinterpret_cast<const char*>(&word), sizeof word);
}

template <typename T>
py::object own(T* object) {
  return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
}

py::object intern(const char* name) { return own(PyUnicode_InternFromString(name)); }

bool is_a(py::handle object, py::handle type) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
}

}  // namespace

std::string stack_key(int depth, py::handle is_users, py::handle outer_frame) {
  std::string key;
  key.reserve(512);
  auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (bool found = false; key.size() < kMostFrames * kBytesPerFrame; --depth) {
    if (!held && !found && !outer_frame.is_none()) held = std::exchange(outer_frame, Py_None)();
    if (!held || held.is_none()) break;
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    if (depth <= 0) {
      PyCodeObject* code = PyFrame_GetCode(frame);
      Py_DECREF(code);  // the frame has it
      put(key, reinterpret_cast<intptr_t>(code));
      put(key, last_instruction(frame));
      if (found) break;
      const py::object answer = own(PyObject_GetItem(is_users.ptr(), code->co_filename));
      if (!answer) throw py::error_already_set();
      found = answer.ptr() == Py_True;
    }
    held = own(PyFrame_GetBack(frame));
  }
  return key;
}

Signer::Signer(py::object is_users, py::type tensor, py::type ignored, py::object outer_frame)
    : is_users_(std::move(is_users)),
      outer_frame_(std::move(outer_frame)),
      tensor_(std::move(tensor)),
      ignored_(std::move(ignored)),
      dtype_(intern("dtype")),
      shape_(intern("shape")),
      stride_(intern("stride")) {}

py::object Signer::sign(const py::args& facts) const {
  std::string key = stack_key(1, is_users_, outer_frame_);
  put(key, 0);  // no code lies there
  if (append(key, facts)) return py::bytes(key);
  // A tensor without strides is no error, but Ctrl-C is.
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) throw py::error_already_set();
  PyErr_Clear();
  return py::none();
}

bool Signer::append(std::string& key, py::handle fact) const {
  PyObject* object = fact.ptr();
  if (key.size() > kLongestKey) return false;
  if (PyLong_Check(object)) {
    int overflow = 0;
    key += kInteger;
    put(key, PyLong_AsLongLongAndOverflow(object, &overflow));
    return !overflow;
  }
  if (PyList_Check(object) || PyTuple_Check(object)) {
    key += kList;
    put(key, PySequence_Fast_GET_SIZE(object));
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
      const auto item = py::reinterpret_borrow<py::object>(PySequence_Fast_GET_ITEM(object, i));
      if (!append(key, item)) return false;
    }
    return true;
  }
  if (fact.is_none() || is_a(fact, ignored_)) {
    key += kNone;
    return true;
  }
  return is_a(fact, tensor_) && append_tensor(key, fact);
}

bool Signer::append_tensor(std::string& key, py::handle tensor) const {
  const py::object dtype = own(PyObject_GetAttr(tensor.ptr(), dtype_.ptr()));
  if (!dtype) return false;
  key += kTensor;
  put(key, reinterpret_cast<intptr_t>(dtype.ptr()));  // torch keeps one object for each
  const py::object shape = own(PyObject_GetAttr(tensor.ptr(), shape_.ptr()));
  if (!shape || !append(key, shape)) return false;
  const py::object strides = own(PyObject_CallMethodNoArgs(tensor.ptr(), stride_.ptr()));
  return strides && append(key, strides);
}

}  // namespace commcheck::guard
