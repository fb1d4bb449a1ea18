// What rounds and payloads share: a connected socket, and waiting for several.
#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <vector>

#include "host/waiting.h"

namespace commcheck::links {

using host::Clock;

constexpr int kSendFlags = MSG_DONTWAIT | MSG_NOSIGNAL;

inline bool would_block() { return errno == EAGAIN || errno == EWOULDBLOCK || errno == EINTR; }

// Yields for a while and then sleeps, like a wait in shared memory. Returns whether one of the
// sockets has an event. A signal ends the sleep, so that Ctrl-C is seen.
inline bool wait_for(std::vector<pollfd>& sockets, Clock::time_point deadline) {
  const auto ready = [&] { return poll(sockets.data(), sockets.size(), 0) > 0; };
  if (ready() || host::yield_until(std::min(deadline, Clock::now() + host::kWakeUp), ready)) {
    return true;
  }
  const int64_t left = std::chrono::nanoseconds(deadline - Clock::now()).count();
  const timespec timeout{left / 1'000'000'000, left % 1'000'000'000};
  return left > 0 && ppoll(sockets.data(), sockets.size(), &timeout, nullptr) > 0;
}

}  // namespace commcheck::links
