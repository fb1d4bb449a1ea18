// How far the signed sum of a reduction's result may lie from that of its inputs.
//
// Each element of a healthy result errs by at most g * sum(|x|), with g = (1 + u)^(ranks + 1) - 1,
// in any order of addition. The signs do not depend on those errors, so by Hoeffding's inequality
// their signed sum passes 9 times their 2-norm with probability under 2 exp(-81 / 2) < 1e-17.
#pragma once

#include <vector>

#include "sums/summary.h"

namespace commcheck::sums {

// One rank's terms. A chunk is wrong if all ranks' residuals add up to more than their bounds.
struct Terms {
  // By chunk. Residuals are the bits of doubles, or integers that wrap at 2^64 and must cancel.
  std::vector<uint64_t> residuals;
  std::vector<double> bounds;       // infinite where nothing can be said
  std::vector<uint32_t> checksums;  // of a result that is shared

  // The same for the whole call, which is all that a healthy one posts: see host::CallHashes.
  uint64_t residual = 0;
  double tolerance = 0;
  uint64_t checksum = 0;

  // While the bounds of all ranks add up to less, no sum overflows.
  double overflow_bound = 0;
};

struct Reduction {
  int ranks;
  double factor;   // that the backend applies to this rank's input
  bool shared;     // whether all ranks have this result, and not one rank each element
  bool subtracts;  // whether this rank stands for those that have it
};

Terms terms_of(const Scheme& scheme, const Reduction& reduction, const std::vector<Summary>& inputs,
               const std::vector<Summary>& results);

}  // namespace commcheck::sums
