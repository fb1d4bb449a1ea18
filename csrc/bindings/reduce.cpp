#include "reduce/reduce.h"

#include <pybind11/stl.h>

#include <deque>

#include "bindings/bindings.h"

namespace commcheck {
namespace {

// Below this the work takes a few microseconds, and getting the GIL back can take milliseconds.
constexpr size_t kReleaseGilFrom = 128 * 1024;

// Returns a checksum for each index in `checked`: a source's, or after those the result's.
std::vector<uint32_t> fold(std::string_view dtype, std::string_view op, py::handle out,
                           const py::sequence& parts, const std::vector<size_t>& checked) {
  const auto kernel = reduce::find_kernel(dtype, op);
  if (!kernel) throw py::value_error("no such reduction");
  const Bytes to(out, PyBUF_WRITABLE);
  const size_t size = to.size(), count = parts.size();
  if (count == 0 || size % kernel->itemsize != 0) throw py::value_error("nothing whole to reduce");
  std::vector<uint32_t> crcs(checked.size());
  std::vector<uint32_t*> crc_of(count + 1);
  for (size_t i = 0; i < checked.size(); ++i) crc_of.at(checked[i]) = &crcs[i];
  std::deque<Bytes> pinned;
  std::vector<reduce::Source> sources;
  for (size_t i = 0; i < count; ++i) {
    const Bytes& from = pinned.emplace_back(py::object(parts[i]));
    if (from.size() != size) throw py::value_error("source and destination differ in size");
    if (to.data() != from.data() && to.data() < from.data() + size &&
        from.data() < to.data() + size) {
      throw py::value_error("source and destination overlap");
    }
    sources.push_back({from.data(), crc_of[i]});
  }
  std::optional<py::gil_scoped_release> release;
  if (size * count >= kReleaseGilFrom) release.emplace();
  reduce::fold(*kernel, sources.data(), count, {to.data(), crc_of[count]}, size);
  return crcs;
}

}  // namespace

void bind_reduce(py::module_ module) {
  module.def("fold", &fold, py::arg("dtype"), py::arg("op"), py::arg("out"), py::arg("sources"),
             py::arg("checked") = py::tuple());
  module.def("supports", [](std::string_view dtype, std::string_view op) {
    return reduce::find_kernel(dtype, op).has_value();
  });
  module.def("variants", &reduce::variants);
  module.def("use_variant", &reduce::use_variant, py::arg("name"));
}

}  // namespace commcheck
