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

// Waits that outlast their yielding make the next few sleep at once. The other end may need this
// very core: the kernel moves a woken reader to the writer's, and a yield does not always give way.
template <typename Ready>
bool yield_if_it_pays(Clock::time_point deadline, Ready ready) {
  thread_local int sleeps_due = 0, penalty = 0;
  if (sleeps_due > 0) {
    --sleeps_due;
    return false;
  }
  const bool came = host::yield_until(std::min(deadline, Clock::now() + host::kWakeUp), ready);
  penalty = came ? penalty / 2 : std::min(2 * penalty + 1, 64);
  if (!came) sleeps_due = penalty - 1;
  return came;
}

// Yields for a while and then sleeps, like a wait in shared memory. Returns whether one of the
// sockets has an event. A signal ends the sleep, so that Ctrl-C is seen.
inline bool wait_for(std::vector<pollfd>& sockets, Clock::time_point deadline) {
  const auto ready = [&] { return poll(sockets.data(), sockets.size(), 0) > 0; };
  if (ready() || yield_if_it_pays(deadline, ready)) return true;
  const int64_t left = std::chrono::nanoseconds(deadline - Clock::now()).count();
  const timespec timeout{left / 1'000'000'000, left % 1'000'000'000};
  return left > 0 && ppoll(sockets.data(), sockets.size(), &timeout, nullptr) > 0;
}

}  // namespace commcheck::links
