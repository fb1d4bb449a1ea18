// Schemes, spans and summaries as Python sees them: tuples and bytes.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <string_view>

#include "sums/summary.h"

namespace commcheck {

using Triple = std::array<uint64_t, 3>;

inline sums::Scheme scheme_of(const Triple& fields) {
  if (fields[0] > static_cast<uint64_t>(sums::Type::kWord64)) {
    throw pybind11::value_error("no such type");
  }
  return {static_cast<sums::Type>(fields[0]), fields[1], fields[2]};
}

inline sums::Spans spans_of(const sums::Scheme& scheme, const std::vector<Triple>& triples) {
  sums::Spans spans;
  for (const auto& [address, first, count] : triples) {
    if (first > scheme.count || count > scheme.count - first || (count && !address)) {
      throw pybind11::value_error("a span lies outside the call, or has no memory");
    }
    spans.push_back({address, first, count});
  }
  return spans;
}

template <class T>
pybind11::bytes bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

}  // namespace commcheck
