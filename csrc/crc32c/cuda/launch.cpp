#include "crc32c/cuda/launch.h"

#include "crc32c/crc32c.h"
#include "crc32c/cuda/device.h"

namespace commcheck::crc32c::cuda {
namespace {

// Large tiles cost less to combine, but the GPU needs about this many to be busy.
constexpr uint64_t kEnoughTiles = 4096;

uint32_t choose_tile_shift(const Launch::Buffers& buffers) {
  uint64_t total = 0;
  for (const auto& [address, size] : buffers) total += size;
  uint32_t shift = kMaxTileShift;
  while (shift > kMinTileShift && total >> shift < kEnoughTiles) --shift;
  return shift;
}

// What the standard's two inversions add to the remainder of `size` bytes.
uint32_t inversions(uint64_t size) { return combine(~0u, ~0u, size); }

}  // namespace

Launch::Launch(int device, uintptr_t stream, Buffers buffers, uint64_t chunk_size)
    : buffers_(std::move(buffers)) {
  if (chunk_size >> kMaxTileShift == 0 || (chunk_size & (chunk_size - 1)) != 0) {
    throw std::invalid_argument("the chunk size must be a power of two that holds a whole tile");
  }
  chunk_shift_ = __builtin_ctzll(chunk_size);
  size_t chunks = 0;
  for (const auto& [address, size] : buffers_) chunks += pieces(size, chunk_shift_);

  OnDevice scope(device);
  refuse_capture(reinterpret_cast<cudaStream_t>(stream));
  lease_.emplace(device, chunks);
  try {
    enqueue(reinterpret_cast<cudaStream_t>(stream));
  } catch (...) {
    lease_->discard();
    throw;
  }
}

void Launch::enqueue(cudaStream_t stream) {
  Lease& workspace = *lease_;
  workspace->in_flight = true;
  if (!std::exchange(workspace->zeroed, true)) {
    check(cudaMemsetAsync(workspace->sums, 0, workspace->capacity * sizeof(ChunkSum), stream));
  }

  Batch batch{};
  batch.sums = workspace->sums;
  batch.remainders = workspace->remainders;
  batch.tile_shift = choose_tile_shift(buffers_);
  batch.chunk_shift = chunk_shift_;
  const auto flush = [&] {
    if (batch.buffer_count != 0) check(launch_kernel(batch, stream));
    batch.buffer_count = batch.tile_count = 0;
  };
  uint32_t chunks = 0;
  for (const auto& [address, size] : buffers_) {
    if (size == 0) continue;
    if (batch.buffer_count == kMaxBuffers) flush();
    batch.buffers[batch.buffer_count++] = {address, size, batch.tile_count, chunks};
    batch.tile_count += pieces(size, batch.tile_shift);
    chunks += pieces(size, chunk_shift_);
  }
  flush();
  check(cudaEventRecord(workspace->finished, stream));
}

bool Launch::done() { return lease_->done(); }

std::vector<std::vector<uint32_t>> Launch::digests() {
  Lease& workspace = *lease_;
  if (workspace->in_flight) throw std::logic_error("the digests are not ready");
  const uint64_t chunk_size = uint64_t{1} << chunk_shift_;
  const uint32_t whole_chunk = inversions(chunk_size);
  const uint32_t* remainder = workspace->remainders;
  std::vector<std::vector<uint32_t>> result;
  for (const auto& [address, size] : buffers_) {
    std::vector<uint32_t>& list = result.emplace_back();
    for (uint64_t n = size / chunk_size; n != 0; --n) list.push_back(*remainder++ ^ whole_chunk);
    if (size % chunk_size != 0) list.push_back(*remainder++ ^ inversions(size % chunk_size));
  }
  return result;
}

}  // namespace commcheck::crc32c::cuda
