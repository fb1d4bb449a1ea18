// Whether a thread that waits should yield its core or go to sleep at once.
//
// Yielding saves a wake-up. But a busy neighbour, such as a data loader, keeps the core for a whole
// time slice, which costs as much as a hundred wake-ups, whereas a sleeper gets it back promptly.
#pragma once

#include <algorithm>
#include <chrono>

namespace commcheck::host {

// Counts waits, not time, so that it also learns from calls that are far apart.
class YieldPolicy {
 public:
  // A yield that takes longer has lost the core. Linux's slices are 1.4 ms or more on two cores.
  // Much less would count ranks that share the core and are only copying.
  static constexpr std::chrono::microseconds kTimeSlice{1200};

  bool next_wait_yields() {
    if (sleeps_due_ > 0) {
      --sleeps_due_;
      return false;
    }
    // Offsets one loss in about a hundred waits. The floor keeps clear of slow subnormal numbers.
    penalty_ = std::max(penalty_ * 63 / 64, 0.01);
    return true;
  }

  void lost_the_core() {
    penalty_ = std::min(4 * penalty_ + 8, 1024.0);
    sleeps_due_ = static_cast<int>(penalty_);
  }

 private:
  double penalty_ = 0;
  int sleeps_due_ = 0;
};

}  // namespace commcheck::host
