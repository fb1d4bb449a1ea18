// The kernel's interface to the host.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace commcheck::crc32c::cuda {

constexpr uint32_t kMaxBuffers = 64;

// A warp checksums one tile. Tiles are a power of two in this range, so none spans two chunks.
constexpr uint32_t kMinTileShift = 12, kMaxTileShift = 15;

// What the tiles of one chunk have added up so far: their number in the high half, their remainder
// in the low one. Zero before a launch, and again after it.
using ChunkSum = unsigned long long;

// One launch. Tiles and chunks are numbered through all its buffers, none of which is empty.
struct Batch {
  struct Buffer {
    uint64_t address, size;
    uint32_t first_tile, first_chunk;
  };

  ChunkSum* sums;
  uint32_t* remainders;  // Each chunk's CRC register, had it started from zero.
  uint32_t tile_shift, chunk_shift;
  uint32_t tile_count, buffer_count;
  Buffer buffers[kMaxBuffers];
};

// How many pieces of 2^shift bytes hold `size` bytes.
__host__ __device__ inline uint64_t pieces(uint64_t size, uint32_t shift) {
  return (size + (uint64_t{1} << shift) - 1) >> shift;
}

cudaError_t launch_kernel(const Batch& batch, cudaStream_t stream);

}  // namespace commcheck::crc32c::cuda
