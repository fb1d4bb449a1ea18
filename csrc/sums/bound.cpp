#include "sums/bound.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace commcheck::sums {
namespace {

constexpr double kHoeffding = 9;
// A suspicion costs only a look at the chunks. Rounding reaches a fifth of this on usual data.
constexpr double kSuspicious = 2;
// With coarser rounding, weights would hide a huge error in the chunk that it dominates.
constexpr double kMostGrowthForWeights = 1e-4;

struct Format {
  double roundoff, tiny, largest;
};
constexpr Format kFormats[] = {{0x1p-11, 0x1p-14, 65504},
                               {0x1p-8, FLT_MIN, 0x1.FEp127},
                               {0x1p-24, FLT_MIN, FLT_MAX},
                               {0x1p-53, DBL_MIN, DBL_MAX}};

// Powers of two that bring the chunks of a result to one size, so that large values do not hide
// errors among small ones. A result of zeros says nothing of the size of its inputs.
std::vector<double> weights_of(const std::vector<Summary>& results) {
  const auto is_usable = [](const Summary& each) { return std::isnormal(each.squares); };
  double largest = 0;
  for (const Summary& each : results) {
    if (is_usable(each)) largest = std::max(largest, each.squares);
  }
  std::vector<double> weights;
  for (const Summary& each : results) {
    const int smaller = is_usable(each) ? std::ilogb(largest) - std::ilogb(each.squares) : 0;
    weights.push_back(std::ldexp(1, std::min(smaller / 2, 40)));
  }
  return weights;
}

void add_floats(Terms& terms, const Scheme& scheme, const Reduction& reduction,
                const std::vector<Summary>& inputs, const std::vector<Summary>& results) {
  const Format format = kFormats[static_cast<int>(scheme.type)];
  const double ranks = reduction.ranks, factor = std::abs(reduction.factor);
  const double size = std::min(scheme.chunk_size(), scheme.count), root = std::sqrt(size);
  const double growth = std::expm1((ranks + 1) * std::log1p(format.roundoff));
  // The check adds doubles too, in chains no longer than this, on the inputs and on the result.
  const double chain = std::min<double>(size, Scheme::kLeastChunk) + size / 1024 + ranks + 16;
  const double own = chain * 0x1p-53 * root * (2 + growth);
  // Flushing to zero loses up to `tiny` as a value is read, scaled and added.
  const double underflow = 3 * root * format.tiny * std::max(1.0, factor) * (1 + growth);
  // A backend may add first and scale last.
  const double safe_norm = format.largest / 2 / (1 + growth) * std::min(1.0, factor);
  terms.overflow_bound = std::min(DBL_MAX, (kHoeffding * growth + own) * safe_norm);

  const bool weighted = reduction.shared && growth < kMostGrowthForWeights;
  const auto weights = weighted ? weights_of(results) : std::vector<double>(inputs.size(), 1);
  double residual = 0;
  for (size_t chunk = 0; chunk < inputs.size(); ++chunk) {
    const Summary &input = inputs[chunk], &result = results[chunk];
    // The square of a double can underflow.
    const double norm = factor * std::sqrt(input.squares + size * DBL_MIN);
    const double rounding = growth * norm + underflow;
    const bool overflowed = result.first_nonfinite != kAllFinite && norm * ranks >= safe_norm;
    const bool known = std::isfinite(norm) && !overflowed;
    const double own_part = reduction.factor * input.sum - (reduction.subtracts ? result.sum : 0);
    terms.residuals.push_back(bit_cast<uint64_t>(own_part));
    terms.bounds.push_back(known ? kHoeffding * rounding + own * norm : HUGE_VAL);
    residual += weights[chunk] * own_part;
    const double tolerance = known ? kSuspicious * rounding + own * norm : HUGE_VAL;
    terms.tolerance = std::hypot(terms.tolerance, weights[chunk] * tolerance);
  }
  terms.residual = bit_cast<uint64_t>(residual);
}

}  // namespace

Terms terms_of(const Scheme& scheme, const Reduction& reduction, const std::vector<Summary>& inputs,
               const std::vector<Summary>& results) {
  Terms terms;
  for (size_t chunk = 0; reduction.shared && chunk < results.size(); ++chunk) {
    terms.checksums.push_back(results[chunk].checksum);
    terms.checksum = signs_of(terms.checksum ^ results[chunk].checksum, 1);
  }
  if (is_float(scheme.type)) {
    add_floats(terms, scheme, reduction, inputs, results);
    return terms;
  }
  for (size_t chunk = 0; chunk < inputs.size(); ++chunk) {
    const uint64_t part =
        inputs[chunk].wrapped - (reduction.subtracts ? results[chunk].wrapped : 0);
    terms.residuals.push_back(part << (64 - 8 * size_of(scheme.type)));
    terms.bounds.push_back(0);
    terms.residual += terms.residuals.back() * key_of(chunk);
  }
  return terms;
}

}  // namespace commcheck::sums
