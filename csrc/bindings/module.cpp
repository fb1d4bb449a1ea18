#include "bindings/bindings.h"

PYBIND11_MODULE(_native, module) {
  commcheck::bind_crc32c(module.def_submodule("crc32c"));
  commcheck::bind_reduce(module.def_submodule("reduce"));
  commcheck::bind_host(module.def_submodule("host"));
  commcheck::bind_calls(module.def_submodule("calls"));
  commcheck::bind_sums(module.def_submodule("sums"));
  commcheck::bind_call_log(module.attr("host"));
  commcheck::bind_links(module.def_submodule("links"));
  commcheck::bind_guard(module.def_submodule("guard"));
  commcheck::bind_guard_calls(module.attr("guard"));
}
