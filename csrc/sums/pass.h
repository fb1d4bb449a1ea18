// The pass over host memory.
#pragma once

#include <vector>

#include "sums/summary.h"

namespace commcheck::sums {

// How many elements the widest vectors of this processor hold.
int widest_lanes();

// One summary for each chunk. The spans lie within the scheme. `lanes` is 4, 8 or 16.
std::vector<Summary> summarize(const Scheme& scheme, const Spans& spans, int lanes);

}  // namespace commcheck::sums
