#pragma once

#include <optional>
#include <vector>

#include "crc32c/cuda/workspace.h"
#include "sums/summary.h"

namespace commcheck::sums::cuda {

// The summary of every chunk of some device memory, on its way. It may be dropped at any time.
class SummaryLaunch {
 public:
  // Queues one kernel a span on `stream`, a cudaStream_t of `device`, and returns at once.
  SummaryLaunch(int device, uintptr_t stream, const Scheme& scheme, const Spans& spans);

  // Safe on any thread, also while another records a graph.
  bool done();

  // Only after done() has returned true.
  std::vector<Summary> summaries();

 private:
  size_t chunks_;
  std::vector<uint8_t> chunk_of_block_;
  std::optional<crc32c::cuda::Lease> lease_;
};

}  // namespace commcheck::sums::cuda
