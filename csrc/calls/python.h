// Python's C API where pybind11's wrappers would cost as much as a round.
#pragma once

#include <pybind11/pybind11.h>

#include <string_view>
#include <system_error>

namespace commcheck::calls {

namespace py = pybind11;

inline py::object own(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Without the tuple that pybind11 builds.
template <typename... Handles>
py::object invoke(py::handle function, const Handles&... arguments) {
  PyObject* stack[] = {nullptr, py::handle(arguments).ptr()...};
  return own(PyObject_Vectorcall(function.ptr(), stack + 1,
                                 sizeof...(arguments) | PY_VECTORCALL_ARGUMENTS_OFFSET, nullptr));
}

inline py::handle intern(const char* name) { return PyUnicode_InternFromString(name); }

inline std::string_view view(py::handle bytes) {
  return {PyBytes_AS_STRING(bytes.ptr()), static_cast<size_t>(PyBytes_GET_SIZE(bytes.ptr()))};
}

// A failed system call becomes the OSError of its number.
template <typename Work>
bool without_gil(Work work) {
  try {
    py::gil_scoped_release release;
    return work();
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
    throw py::error_already_set();
  }
}

}  // namespace commcheck::calls
