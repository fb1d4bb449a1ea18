#include "sums/cuda/launch.h"

#include <algorithm>

#include "crc32c/cuda/device.h"
#include "sums/cuda/kernel.h"

namespace commcheck::sums::cuda {

using crc32c::cuda::check;
using crc32c::cuda::OnDevice;

SummaryLaunch::SummaryLaunch(int device, uintptr_t stream, const Scheme& scheme, const Spans& spans)
    : chunks_(scheme.chunks()) {
  // With all chunks, that is enough blocks to fill a GPU.
  constexpr uint64_t kMostTilesPerChunk = 14;
  Job job{};
  job.seed = scheme.seed;
  job.chunk_size = scheme.chunk_size();
  job.tiles_per_chunk = std::min(job.chunk_size / Scheme::kLeastChunk, kMostTilesPerChunk);
  job.tile_size = (job.chunk_size / 256 + job.tiles_per_chunk - 1) / job.tiles_per_chunk * 256;
  const auto tile_of = [&](uint64_t index) {
    return index / job.chunk_size * job.tiles_per_chunk + index % job.chunk_size / job.tile_size;
  };
  std::vector<std::pair<Job, uint32_t>> jobs;
  for (const Span& span : spans) {
    if (span.count == 0) continue;
    job.span = span;
    job.first_tile = tile_of(span.first);
    const uint32_t end = tile_of(span.first + span.count - 1) + 1;
    jobs.emplace_back(job, end - job.first_tile);
    for (uint32_t tile = job.first_tile; tile < end; ++tile) {
      chunk_of_block_.push_back(tile / job.tiles_per_chunk);
    }
  }

  const auto queue = reinterpret_cast<cudaStream_t>(stream);
  OnDevice scope(device);
  crc32c::cuda::refuse_capture(queue);
  auto& workspace =
      lease_.emplace(device, chunk_of_block_.size() * sizeof(Summary) / sizeof(uint32_t));
  try {
    workspace->in_flight = true;
    auto* next = reinterpret_cast<Summary*>(workspace->remainders);
    for (auto& [each, blocks] : jobs) {
      each.summaries = next;
      next += blocks;
      check(launch_kernel(scheme.type, each, blocks, queue));
    }
    check(cudaEventRecord(workspace->finished, queue));
  } catch (...) {
    workspace.discard();
    throw;
  }
}

bool SummaryLaunch::done() { return lease_->done(); }

std::vector<Summary> SummaryLaunch::summaries() {
  auto& workspace = *lease_;
  if (workspace->in_flight) throw std::logic_error("the summaries are not ready");
  std::vector<Summary> result(chunks_);
  const auto* next = reinterpret_cast<const Summary*>(workspace->remainders);
  for (const uint8_t chunk : chunk_of_block_) result[chunk].add(*next++);
  return result;
}

}  // namespace commcheck::sums::cuda
