#include "reduce/reduce.h"

#include <pybind11/stl.h>

#include <deque>

#include "bindings/bindings.h"

namespace commcheck {
namespace {

// Below this the work takes a few microseconds, and getting the GIL back can take milliseconds.
constexpr size_t kReleaseGilFrom = 128 * 1024;

// With `checked`, returns the checksum of each source and then that of the result.
std::vector<uint32_t> fold(std::string_view dtype, std::string_view op, py::handle out,
                           const py::sequence& parts, bool checked) {
  const auto kernel = reduce::find_kernel(dtype, op);
  if (!kernel) throw py::value_error("no such reduction");
  const Bytes to(out, PyBUF_WRITABLE);
  const size_t size = to.size(), count = parts.size();
  if (count == 0 || size % kernel->itemsize != 0) throw py::value_error("nothing whole to reduce");
  std::vector<uint32_t> crcs(checked ? count + 1 : 0);
  std::deque<Bytes> pinned;
  std::vector<reduce::Source> sources;
  for (size_t i = 0; i < count; ++i) {
    const Bytes& from = pinned.emplace_back(py::object(parts[i]));
    if (from.size() != size) throw py::value_error("source and destination differ in size");
    if (to.data() != from.data() && to.data() < from.data() + size &&
        from.data() < to.data() + size) {
      throw py::value_error("source and destination overlap");
    }
    sources.push_back({from.data(), checked ? &crcs[i] : nullptr});
  }
  std::optional<py::gil_scoped_release> release;
  if (size * count >= kReleaseGilFrom) release.emplace();
  reduce::fold(*kernel, sources.data(), count, {to.data(), checked ? &crcs[count] : nullptr}, size);
  return crcs;
}

}  // namespace

void bind_reduce(py::module_ module) {
  module.def("fold", &fold, py::arg("dtype"), py::arg("op"), py::arg("out"), py::arg("sources"),
             py::arg("checked") = false);
  module.def("supports", [](std::string_view dtype, std::string_view op) {
    return reduce::find_kernel(dtype, op).has_value();
  });
  module.def("variants", &reduce::variants);
  module.def("use_variant", &reduce::use_variant, py::arg("name"));
}

}  // namespace commcheck
