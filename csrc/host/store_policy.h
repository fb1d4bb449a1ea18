// Whether a thread writes to its ring through the cache or past it.
//
// A ring's lines were last read by other ranks. Where those share the writer's last-level cache,
// taking the lines back is cheap. Between chiplets it took three times as long as a way through
// memory. Ranks move, and a virtual machine hides where they are, so the writer times both ways.
#pragma once

#include "crc32c/crc32c.h"
#include "host/waiting.h"

namespace commcheck::host {

class StorePolicy {
 public:
  bool next_write_is_uncached() {
    // The readers then have to go to memory as well, so a small gain is none.
    const bool better = cost_[false] > 1.5 * cost_[true];
    return ++writes_ % kWritesPerTrial == 0 ? !better : better;
  }

  // An estimate rises slowly, since a write may have been preempted or have met new pages.
  void note(bool uncached, double nanoseconds_per_byte) {
    cost_[uncached] = std::clamp(nanoseconds_per_byte, kLeast, 1.25 * cost_[uncached]);
  }

 private:
  static constexpr unsigned kWritesPerTrial = 128;
  static constexpr double kLeast = 0.01;

  double cost_[2] = {kLeast, kLeast};
  unsigned writes_ = 0;
};

// As crc32c::copy.
inline uint32_t write_to_ring(uint32_t crc, char* ring, const char* data, size_t size) {
  if (size < 8192) return crc32c::copy(crc, ring, data, size);  // too short to bypass the cache
  static thread_local StorePolicy policy;
  const bool uncached = policy.next_write_is_uncached();
  const auto start = Clock::now();
  crc = (uncached ? crc32c::copy_uncached : crc32c::copy)(crc, ring, data, size);
  policy.note(uncached,
              std::chrono::duration<double, std::nano>(Clock::now() - start).count() / size);
  return crc;
}

}  // namespace commcheck::host
