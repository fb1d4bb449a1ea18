#include <cmath>
#include <optional>

#include "bindings/bindings.h"
#include "bindings/summaries.h"
#include "sums/bound.h"
#include "sums/pass.h"

namespace commcheck {
namespace {

// Below this the pass takes microseconds, and getting the GIL back can take milliseconds.
constexpr uint64_t kReleaseGilFrom = 64 * 1024;

std::vector<sums::Summary> summaries_in(std::string_view bytes) {
  std::vector<sums::Summary> summaries(bytes.size() / sizeof(sums::Summary));
  bytes.copy(reinterpret_cast<char*>(summaries.data()), summaries.size() * sizeof(sums::Summary));
  return summaries;
}

py::bytes summarize(const Triple& fields, const std::vector<Triple>& triples, int lanes) {
  const sums::Scheme scheme = scheme_of(fields);
  const sums::Spans spans = spans_of(scheme, triples);
  std::optional<py::gil_scoped_release> release;
  if (scheme.count >= kReleaseGilFrom) release.emplace();
  const auto summaries = sums::summarize(scheme, spans, std::min(lanes, sums::widest_lanes()));
  release.reset();
  return bytes_of(summaries);
}

py::tuple terms(const Triple& fields, std::string_view before, std::string_view after, int ranks,
                double factor, bool shared, bool subtracts) {
  const sums::Scheme scheme = scheme_of(fields);
  const auto inputs = summaries_in(before), results = summaries_in(after);
  if (inputs.size() != scheme.chunks() || results.size() != scheme.chunks()) {
    throw py::value_error("the summaries are not of this scheme");
  }
  const auto made = sums::terms_of(scheme, {ranks, factor, shared, subtracts}, inputs, results);
  return py::make_tuple(made.residual, sums::bit_cast<uint64_t>(made.tolerance), made.checksum,
                        bytes_of(made.residuals), bytes_of(made.bounds), bytes_of(made.checksums),
                        made.overflow_bound);
}

py::object nonfinite(std::string_view bytes) {
  sums::Summary whole;
  for (const sums::Summary& each : summaries_in(bytes)) whole.add(each);
  if (whole.first_nonfinite == sums::kAllFinite) return py::none();
  return py::make_tuple(whole.first_nonfinite, std::isnan(whole.squares));
}

}  // namespace

void bind_sums(py::module_ module) {
  module.def("summarize", &summarize, py::arg("scheme"), py::arg("spans"), py::arg("lanes") = 16);
  module.def("terms", &terms);
  module.def("nonfinite", &nonfinite);
  module.def("chunk_size", [](uint64_t count) { return sums::Scheme{{}, count, 0}.chunk_size(); });
}

}  // namespace commcheck
