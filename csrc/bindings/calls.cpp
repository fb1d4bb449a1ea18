// Without pybind11's dispatch, which would cost as much as a round.
#include "bindings/bindings.h"
#include "calls/collectives.h"

namespace commcheck {
namespace {

using calls::Call;
using Arguments = PyObject* const*;

calls::Helpers* helpers = nullptr;

// The last three arguments are the group, the time-out and the tag.
template <Py_ssize_t kCount, typename Body>
void define(py::module_& module, const char* name, Body body) {
  static const py::handle interned = calls::intern(name);
  static const Body run = body;
  const auto entry = [](PyObject*, Arguments arguments, Py_ssize_t count) -> PyObject* {
    try {
      if (count != kCount + 3 || !helpers) throw py::type_error("wrong use of a native call");
      Call call(*helpers, interned, arguments[kCount + 1], arguments[kCount + 2]);
      return call.run(arguments[kCount], [&] { return run(call, arguments); }).release().ptr();
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const std::exception& error) {
      py::set_error(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  static PyMethodDef method = {name,
                               reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(+entry)),
                               METH_FASTCALL, nullptr};
  module.attr(name) = calls::own(PyCFunction_New(&method, nullptr));
}

}  // namespace

void bind_calls(py::module_ module) {
  using namespace calls;
  module.def("use_helpers", [](py::object all) { helpers = new Helpers(all); });
  define<0>(module, "safe_barrier", [](Call& call, Arguments) { return barrier(call); });
  define<2>(module, "safe_broadcast",
            [](Call& call, Arguments a) { return broadcast_array(call, a[0], a[1]); });
  define<2>(module, "safe_gather",
            [](Call& call, Arguments a) { return gather_arrays(call, a[0], a[1]); });
  define<1>(module, "safe_all_gather",
            [](Call& call, Arguments a) { return gather_arrays(call, a[0], {}); });
  define<2>(module, "safe_all_reduce",
            [](Call& call, Arguments a) { return all_reduce(call, a[0], a[1]); });
  define<2>(module, "safe_broadcast_str",
            [](Call& call, Arguments a) { return broadcast_str(call, a[0], a[1]); });
  define<2>(module, "safe_broadcast_object",
            [](Call& call, Arguments a) { return broadcast_object(call, a[0], a[1]); });
  define<2>(module, "safe_gather_object",
            [](Call& call, Arguments a) { return gather_objects(call, a[0], a[1]); });
  define<1>(module, "safe_all_gather_object",
            [](Call& call, Arguments a) { return gather_objects(call, a[0], {}); });
}

}  // namespace commcheck
