// Whether a thread writes to its ring through the cache or past it.
//
// A ring's lines were last read by other ranks. Where those share the writer's last-level cache,
// taking the lines back is cheap. Between chiplets it took three times as long as a way through
// memory. Ranks move, and a virtual machine hides where they are, so the writer times both ways.
#pragma once

#include <array>

#include "crc32c/crc32c.h"
#include "host/waiting.h"

namespace commcheck::host {

// It keeps to one way for a period, and times only the second half. By then it has been round the
// ring, whose lines are no longer where the other way left them.
class StorePolicy {
 public:
  bool uncached() const { return uncached_; }

  void note(double nanoseconds_per_byte) {
    samples_[writes_ % samples_.size()] = nanoseconds_per_byte;
    if (++writes_ % kPeriod != 0) return;
    // The median, since a write may have been preempted or have met new pages.
    const auto middle = samples_.begin() + samples_.size() / 2;
    std::nth_element(samples_.begin(), middle, samples_.end());
    cost_[uncached_] = *middle;
    // The readers then have to go to memory as well, so a small gain is none.
    const bool better = cost_[false] > 1.25 * cost_[true];
    uncached_ = writes_ % (kPeriod * kPeriodsPerTrial) == 0 ? !better : better;
  }

 private:
  static constexpr unsigned kPeriod = 2 * kRingPieces, kPeriodsPerTrial = 64;

  std::array<double, kPeriod / 2> samples_ = {};
  double cost_[2] = {0, 0};
  unsigned writes_ = 0;
  bool uncached_ = false;
};

// As crc32c::copy.
inline uint32_t write_to_ring(uint32_t crc, char* ring, const char* data, size_t size) {
  if (size < 8192) return crc32c::copy(crc, ring, data, size);  // too short to bypass the cache
  static thread_local StorePolicy policy;
  const auto start = Clock::now();
  crc = (policy.uncached() ? crc32c::copy_uncached : crc32c::copy)(crc, ring, data, size);
  policy.note(std::chrono::duration<double, std::nano>(Clock::now() - start).count() / size);
  return crc;
}

}  // namespace commcheck::host
