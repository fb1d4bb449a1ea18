// CRC32C of device memory. The tests also compile this file for the CPU.
//
// A CRC is linear: it is the XOR of all words, each multiplied by x^(8 * its distance from the
// end). Multiplying by x^(8n) is "moving n bytes ahead", and zero bytes add nothing.
#include "crc32c/cuda/kernel.h"
#include "crc32c/cuda/tables.cuh"

namespace commcheck::crc32c::cuda {
namespace {

constexpr uint32_t kWarps = 8, kThreads = kWarps * kLanes, kAllLanes = 0xFFFFFFFF;
constexpr uint32_t kRowsInFlight = 8, kStepBytes = kRowsInFlight * kRowBytes;
constexpr uint32_t kLineBytes = 128;

constexpr Tables kHostTables = make_tables();
__device__ const Tables kTables = kHostTables;

// In shared memory, entry [value][n] of next_row is repeated in banks 8n to 8n + 7 of line `value`.
constexpr uint32_t kSharedVectors = 256 * kLineBytes / sizeof(uint4);

__device__ void fill_shared_table(uint4* shared) {
#pragma unroll
  for (uint32_t round = 0; round < kSharedVectors / kThreads; ++round) {
    const uint32_t i = round * kThreads + threadIdx.x;
    const uint32_t entry = kTables.next_row[i / 8][i / 2 % 4];
    shared[i] = make_uint4(entry, entry, entry, entry);
  }
}

// Moves a word one row ahead with four look-ups. The lanes of a quad take the four bytes in
// different orders, and each quad has its own copy, so the 32 lanes always hit 32 different banks.
class RowMover {
 public:
  __device__ RowMover(const uint4* shared, uint32_t lane)
      : table_(reinterpret_cast<const char*>(shared)) {
#pragma unroll
    for (uint32_t turn = 0; turn < 4; ++turn) {
      const uint32_t n = (lane + turn) % 4;
      weights_[turn] = kLineBytes << 8 * n;
      banks_[turn] = (8 * n + lane / 4) * 4;
    }
  }

  __device__ uint32_t operator()(uint32_t word) const {
    uint32_t moved = 0;
#pragma unroll
    for (uint32_t turn = 0; turn < 4; ++turn) {
      // One instruction for: byte n of the word * kLineBytes + bank.
      moved ^=
          *reinterpret_cast<const uint32_t*>(table_ + __dp4a(word, weights_[turn], banks_[turn]));
    }
    return moved;
  }

 private:
  const char* table_;
  uint32_t weights_[4], banks_[4];
};

__device__ uint4 load(uint64_t address) { return __ldg(reinterpret_cast<const uint4*>(address)); }

// The aligned vector at `address`. Bytes outside [begin, end) are not read and count as zero.
__device__ uint4 load_clipped(uint64_t address, uint64_t begin, uint64_t end) {
  if (address >= begin && address + 16 <= end) return load(address);
  uint64_t low = 0, high = 0;
  const uint64_t stop = address + 16 < end ? address + 16 : end;
#pragma unroll 1
  for (uint64_t at = address > begin ? address : begin; at < stop; ++at) {
    const uint64_t bits = uint64_t{__ldg(reinterpret_cast<const uint8_t*>(at))} << at % 8 * 8;
    low |= at % 16 < 8 ? bits : 0;
    high |= at % 16 < 8 ? 0 : bits;
  }
  return make_uint4(uint32_t(low), uint32_t(low >> 32), uint32_t(high), uint32_t(high >> 32));
}

__device__ uint32_t xor_of_lanes(uint32_t word) {
#pragma unroll
  for (uint32_t other = 1; other < kLanes; other *= 2) {
    word ^= __shfl_xor_sync(kAllLanes, word, other);
  }
  return word;
}

__device__ uint64_t wide_product(uint32_t a, uint32_t b) { return uint64_t{a} * b; }

// The sum of four carry-less products, with x^0 in bit 62. Integer multiplication gives those on
// every fourth bit: at most eight ones add up in one place, so their carries stay in the gap.
__device__ uint64_t dot_product(uint4 a, uint4 b) {
  constexpr uint64_t kEveryFourth = 0x1111111111111111;
  uint64_t sum = 0;
#pragma unroll
  for (uint32_t phase = 0; phase < 4; ++phase) {
    uint64_t terms = 0;
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      const uint32_t of_a = uint32_t(kEveryFourth << i);
      const uint32_t of_b = uint32_t(kEveryFourth << (4 + phase - i) % 4);
      terms ^= wide_product(a.x & of_a, b.x & of_b) ^ wide_product(a.y & of_a, b.y & of_b) ^
               wide_product(a.z & of_a, b.z & of_b) ^ wide_product(a.w & of_a, b.w & of_b);
    }
    sum |= terms & kEveryFourth << phase;
  }
  return sum;
}

// All lanes pass the same values, and each moves one bit. `bytes` may be negative, to -kPeriod.
__device__ uint32_t move_ahead(uint32_t word, int64_t bytes, uint32_t lane) {
  uint32_t distance = uint64_t(bytes + kPeriod) % kPeriod;
#pragma unroll 1
  for (uint32_t n = 0; distance != 0; ++n, distance /= 16) {
    if (distance % 16 == 0) continue;
    const uint32_t term = kTables.by_hex_digit[n][distance % 16][lane];
    word = xor_of_lanes(word & kOne >> lane ? term : 0);
  }
  return word;
}

// The remainder of the row that the lanes hold. Warps tend to get here together, and then nothing
// reads memory: keep this short.
__device__ uint32_t row_remainder(uint4 words, uint32_t lane) {
  const uint64_t sum = dot_product(words, reinterpret_cast<const uint4*>(kTables.to_row_end)[lane]);
  const uint32_t below_x32 = uint32_t(sum >> 31), from_x32 = uint32_t(sum << 1);
  return xor_of_lanes(below_x32) ^ move_ahead(xor_of_lanes(from_x32), 4, lane);
}

// What the bytes in [begin, end) add to the remainder of a chunk. The whole warp calls this.
__device__ uint32_t tile_remainder(uint64_t begin, uint64_t end, uint64_t chunk_end,
                                   const RowMover& next_row, uint32_t lane) {
  uint4 sum = make_uint4(0, 0, 0, 0);
  uint64_t at = begin / kLineBytes * kLineBytes;
#pragma unroll 1
  for (; at < end; at += kStepBytes) {
    const uint64_t column = at + 16 * lane;
    uint4 rows[kRowsInFlight];
    if (at >= begin && at + kStepBytes <= end) {
#pragma unroll
      for (uint32_t i = 0; i < kRowsInFlight; ++i) rows[i] = load(column + i * kRowBytes);
    } else {
#pragma unroll
      for (uint32_t i = 0; i < kRowsInFlight; ++i) {
        rows[i] = load_clipped(column + i * kRowBytes, begin, end);
      }
    }
#pragma unroll
    for (uint32_t i = 0; i < kRowsInFlight; ++i) {
      sum = make_uint4(next_row(sum.x) ^ rows[i].x, next_row(sum.y) ^ rows[i].y,
                       next_row(sum.z) ^ rows[i].z, next_row(sum.w) ^ rows[i].w);
    }
  }

  return move_ahead(row_remainder(sum, lane), int64_t(chunk_end - at), lane);
}

// The last tile to arrive publishes the chunk's remainder and clears the sum for the next launch.
// Atomics on one word keep their order without a fence, so the last count includes every XOR.
__device__ void add_to_chunk(uint32_t remainder, uint32_t tiles, ChunkSum* sum, uint32_t* result) {
  atomicXor(sum, ChunkSum{remainder});
  const ChunkSum before = atomicAdd(sum, ChunkSum{1} << 32);
  if ((before >> 32) + 1 != tiles) return;
  *result = uint32_t(before);
  *sum = 0;
}

__device__ uint64_t piece_end(uint64_t begin, uint32_t shift, uint64_t size) {
  const uint64_t end = begin + (uint64_t{1} << shift);
  return end < size ? end : size;
}

__global__ void __launch_bounds__(kThreads, 4) crc32c_kernel(const __grid_constant__ Batch batch) {
  __shared__ uint4 shared_table[kSharedVectors];
  fill_shared_table(shared_table);
  __syncthreads();

  // The shuffle tells the compiler that all lanes agree, so the tile can live in uniform registers.
  const uint32_t warp = __shfl_sync(kAllLanes, threadIdx.x / kLanes, 0);
  const uint32_t lane = threadIdx.x % kLanes, tile = blockIdx.x * kWarps + warp;
  if (tile >= batch.tile_count) return;
  uint32_t index = 0;
#pragma unroll 1
  while (index + 1 < batch.buffer_count && batch.buffers[index + 1].first_tile <= tile) ++index;
  const Batch::Buffer buffer = batch.buffers[index];

  const uint64_t begin = uint64_t{tile - buffer.first_tile} << batch.tile_shift;
  const uint64_t end = piece_end(begin, batch.tile_shift, buffer.size);
  const uint64_t chunk = begin >> batch.chunk_shift, chunk_begin = chunk << batch.chunk_shift;
  const uint64_t chunk_end = piece_end(chunk_begin, batch.chunk_shift, buffer.size);
  const uint32_t tiles = uint32_t(pieces(chunk_end - chunk_begin, batch.tile_shift));
  const uint32_t slot = buffer.first_chunk + uint32_t(chunk);

  const uint32_t remainder =
      tile_remainder(buffer.address + begin, buffer.address + end, buffer.address + chunk_end,
                     RowMover(shared_table, lane), lane);
  if (lane == 0) add_to_chunk(remainder, tiles, batch.sums + slot, batch.remainders + slot);
}

}  // namespace

cudaError_t launch_kernel(const Batch& batch, cudaStream_t stream) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3((batch.tile_count + kWarps - 1) / kWarps);
  config.blockDim = dim3(kThreads);
  config.stream = stream;
  return cudaLaunchKernelEx(&config, crc32c_kernel, batch);
}

}  // namespace commcheck::crc32c::cuda
