// The kernel's interface to the host.
#pragma once

#include <cuda_runtime.h>

#include "sums/summary.h"

namespace commcheck::sums::cuda {

// Tiles cut the call's elements evenly. A block reads the part of one tile that is in `span`.
struct Job {
  Span span;
  uint64_t seed, chunk_size, tile_size;
  uint32_t tiles_per_chunk, first_tile;
  Summary* summaries;  // one for each block
};

cudaError_t launch_kernel(Type type, const Job& job, uint32_t blocks, cudaStream_t stream);

}  // namespace commcheck::sums::cuda
