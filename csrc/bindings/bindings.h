#pragma once

#include <pybind11/pybind11.h>

#include <cstddef>
#include <string_view>

namespace commcheck {

namespace py = pybind11;

// The memory of a contiguous Python buffer, pinned for as long as this lives.
class Bytes {
 public:
  explicit Bytes(py::handle object, int flags = PyBUF_SIMPLE) {
    if (PyObject_GetBuffer(object.ptr(), &buffer_, flags) != 0) throw py::error_already_set();
  }
  Bytes(const Bytes&) = delete;
  Bytes& operator=(const Bytes&) = delete;
  ~Bytes() { PyBuffer_Release(&buffer_); }

  char* data() const { return static_cast<char*>(buffer_.buf); }
  size_t size() const { return static_cast<size_t>(buffer_.len); }
  std::string_view view() const { return {data(), size()}; }

 private:
  Py_buffer buffer_;
};

void bind_calls(py::module_ module);
void bind_call_log(py::module_ module);
void bind_crc32c(py::module_ module);
void bind_guard(py::module_ module);
void bind_guard_calls(py::module_ module);
void bind_host(py::module_ module);
void bind_reduce(py::module_ module);
void bind_sums(py::module_ module);
void bind_links(py::module_ module);

}  // namespace commcheck
