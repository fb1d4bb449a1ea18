#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "bindings/mark.h"
#include "host/guard_ledger.h"

namespace commcheck {

using host::CallHashes;
using host::Ledger;

void bind_guard(py::module_ module) {
  module.attr("DIFFERS") = int{host::kDiffers};
  module.attr("CROSSED") = int{host::kCrossed};
  module.attr("HOST_COMPLETE") = int{host::kHostComplete};
  module.def("merge", [](const Fields& one, const Fields& other) {
    CallHashes sum = mark_of(one);
    const int findings = host::merge(sum, mark_of(other));
    return std::make_pair(findings, fields_of(sum));
  });

  py::class_<Ledger>(module, "Ledger")
      .def(py::init<const host::Rounds&, const std::vector<size_t>&, bool>(),
           py::keep_alive<1, 2>())
      .def_static("alone", &Ledger::alone)
      .def("post", [](Ledger& self, const Fields& mark) { return self.post(mark_of(mark)); })
      .def("sum",
           [](const Ledger& self, uint64_t key) -> std::optional<Fields> {
             if (const auto sum = self.sum(key)) return fields_of(*sum);
             return std::nullopt;
           })
      .def("posted", &Ledger::posted)
      .def("agree", &Ledger::agree)
      .def("agreed", &Ledger::agreed)
      .def("wait_agreed", &Ledger::wait_agreed, py::call_guard<py::gil_scoped_release>());
}

}  // namespace commcheck
