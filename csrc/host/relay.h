// Hands numbered turns to a helper thread, and tells when each is over. Turns count from 1.
#pragma once

#include "host/waiting.h"

namespace commcheck::host {

class Relay {
 public:
  // Starts `turn` unless that has been done, and waits for its end. A turn may be started once the
  // one before it has been.
  bool run(uint64_t turn, double seconds) {
    const bool starting = started_.load() < turn;
    if (starting) {
      started_.store(turn);
      ring(start_bell_);
    }
    const auto over = [&] { return finished_.load() >= turn; };
    return wait_until(finish_bell_, after(seconds), over, starting ? kUsualTurn : kWakeUp);
  }

  // For the helper: ends `turn`, and waits until the next has been started.
  void finish(uint64_t turn) {
    finished_.store(turn);
    ring(finish_bell_);
    while (!wait_until(start_bell_, after(3600), [&] { return started_.load() > turn; })) {
    }
  }

 private:
  // After a longer turn, waking up adds only a few percent.
  static constexpr std::chrono::microseconds kUsualTurn{2000};

  std::atomic<uint64_t> started_{0}, finished_{0};
  Bell start_bell_{}, finish_bell_{};
};

}  // namespace commcheck::host
