#include "host/call_log.h"

#include "bindings/bindings.h"

namespace commcheck {
namespace {

// Without pybind11's dispatch, which would cost several times the logging.
PyObject* log_call(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  std::array<std::string_view, 4> parts;
  if (count != 1 + parts.size()) return PyErr_Format(PyExc_TypeError, "takes 5 arguments");
  const uint64_t number = PyLong_AsUnsignedLongLong(arguments[0]);
  if (PyErr_Occurred()) return nullptr;
  for (std::string_view& part : parts) {
    PyObject* text = *++arguments;
    Py_ssize_t size = PyBytes_Check(text) ? PyBytes_GET_SIZE(text) : 0;
    const char* data =
        PyBytes_Check(text) ? PyBytes_AS_STRING(text) : PyUnicode_AsUTF8AndSize(text, &size);
    if (!data) return nullptr;
    part = {data, static_cast<size_t>(size)};
  }
  host::log_call(number, parts);
  Py_RETURN_NONE;
}

bool back_call_log(int descriptor) {
  host::LoggedCall* mapping;
  {
    py::gil_scoped_release release;
    mapping = host::map_call_file(descriptor);
  }
  if (mapping) host::move_call_log(mapping);
  return mapping != nullptr;
}

}  // namespace

void bind_call_log(py::module_ module) {
  static PyMethodDef definition = {
      "log_call", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(log_call)),
      METH_FASTCALL, nullptr};
  module.attr("log_call") =
      py::reinterpret_steal<py::object>(PyCFunction_New(&definition, nullptr));
  module.attr("CALL_LOG_BYTES") = host::kCallLogBytes;
  module.def("logged_calls", &host::logged_calls);
  module.def("call_log", [] { return py::bytes(host::call_log()); });
  module.def("back_call_log", &back_call_log);
  module.def("reset_call_log", &host::reset_call_log);
}

}  // namespace commcheck
