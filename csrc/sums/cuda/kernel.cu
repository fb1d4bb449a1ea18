// Blocks share nothing and add in a fixed order, so equal values give equal summaries.
#include "sums/cuda/kernel.h"

namespace commcheck::sums::cuda {
namespace {

constexpr uint32_t kThreads = 256, kLoadsInFlight = 4;

// Shared memory cannot hold a type with initializers.
struct Stored {
  uint64_t words[sizeof(Summary) / 8];
};

template <Type type>
__global__ void __launch_bounds__(kThreads) summary_kernel(const Job job) {
  const uint64_t tile = job.first_tile + blockIdx.x;
  const uint64_t chunk_start = tile / job.tiles_per_chunk * job.chunk_size;
  uint64_t start = chunk_start + tile % job.tiles_per_chunk * job.tile_size;
  uint64_t end = start + job.tile_size;
  if (end > chunk_start + job.chunk_size) end = chunk_start + job.chunk_size;
  if (end > job.span.first + job.span.count) end = job.span.first + job.span.count;
  if (start < job.span.first) start = job.span.first;

  const auto* values = reinterpret_cast<const Word<type>*>(job.span.address);
  Summary own;
  for (uint64_t at = start + threadIdx.x; at < end; at += kThreads * kLoadsInFlight) {
    Word<type> loaded[kLoadsInFlight];
    for (uint32_t i = 0; i < kLoadsInFlight; ++i) {
      const uint64_t index = at + i * kThreads;
      loaded[i] = index < end ? values[index - job.span.first] : 0;
    }
    // A zero adds nothing to any part of a summary.
    for (uint32_t i = 0; i < kLoadsInFlight; ++i) {
      const uint64_t index = at + i * kThreads;
      add_element<type>(own, loaded[i], index, signs_of(job.seed, index / 64));
    }
  }

  __shared__ Stored partial[kThreads];
  for (uint32_t half = kThreads / 2; half != 0; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) partial[threadIdx.x] = bit_cast<Stored>(own);
    __syncthreads();
    if (threadIdx.x < half) own.add(bit_cast<Summary>(partial[threadIdx.x + half]));
  }
  if (threadIdx.x == 0) job.summaries[blockIdx.x] = own;
}

}  // namespace

cudaError_t launch_kernel(Type type, const Job& job, uint32_t blocks, cudaStream_t stream) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(kThreads);
  config.stream = stream;
  return with_type(type, [&](auto known) {
    return cudaLaunchKernelEx(&config, summary_kernel<decltype(known)::value>, job);
  });
}

}  // namespace commcheck::sums::cuda
