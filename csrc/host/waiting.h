// Waiting for another process or thread: spin briefly, yield for a while, then sleep on a futex.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>

#include "host/layout.h"
#include "host/yield_policy.h"

namespace commcheck::host {

using Clock = std::chrono::steady_clock;

inline Clock::time_point after(double seconds) {
  return Clock::now() + std::chrono::nanoseconds(static_cast<int64_t>(seconds * 1e9));
}

// Call after a sequentially consistent write that somebody may be waiting for.
inline void ring(Bell& bell) {
  if (bell.sleepers.load() == 0) return;
  bell.rings.fetch_add(1);
  syscall(SYS_futex, &bell.rings, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// A few microseconds at most.
template <typename Ready>
bool spin_until(Ready ready) {
  for (int turn = 0; turn < 100; ++turn) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  return false;
}

inline thread_local YieldPolicy yield_policy;

// Lets a rank that shares this core run.
template <typename Ready>
bool yield_until(Clock::time_point drowsy, Ready ready) {
  if (!yield_policy.next_wait_yields()) return false;
  auto now = Clock::now();
  do {
    const auto before = now;
    sched_yield();
    now = Clock::now();
    if (now - before > YieldPolicy::kTimeSlice) {
      yield_policy.lost_the_core();
      return false;
    }
    if (ready()) return true;
  } while (now < drowsy);
  return false;
}

// About what a sleep and a wake-up cost.
constexpr std::chrono::microseconds kWakeUp{200};

template <typename Ready>
bool wait_until(Bell& bell, Clock::time_point deadline, Ready ready,
                std::chrono::microseconds awake = kWakeUp) {
  if (ready() || yield_until(std::min(deadline, Clock::now() + awake), ready)) return true;

  bell.sleepers.fetch_add(1);
  bool done;
  while (true) {
    const uint32_t rings = bell.rings.load();
    const int64_t left = std::chrono::nanoseconds(deadline - Clock::now()).count();
    if ((done = ready()) || left <= 0) break;
    const timespec timeout{left / 1'000'000'000, left % 1'000'000'000};
    syscall(SYS_futex, &bell.rings, FUTEX_WAIT, rings, &timeout, nullptr, 0);
  }
  bell.sleepers.fetch_sub(1);
  return done;
}

}  // namespace commcheck::host
