#include "host/exit.h"

#include <signal.h>
#include <time.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <exception>

namespace commcheck::host {
namespace {

std::atomic<int> listener{-1};
std::atomic<pid_t> owner{0};  // forked children inherit the handlers, but not the listener
std::atomic<bool> terminated{false};
std::atomic<bool> released{false};
timer_t fuse;

bool notify() {
  const int descriptor = listener.load();
  return descriptor >= 0 && owner.load() == getpid() && write(descriptor, "!", 1) == 1;
}

// It must not sleep: the thread that it interrupts may hold the GIL.
void on_sigterm(int) {
  const int saved = errno;
  signal(SIGTERM, SIG_DFL);
  terminated.store(true);
  const itimerspec delay{{0, 0}, {kDelaySeconds, 0}};
  if (!notify() || timer_settime(fuse, 0, &delay, nullptr) != 0) kill(getpid(), SIGTERM);
  errno = saved;
}

void catch_sigterm() {
  if (getpid() == 1) return;  // the signal's default action is ignored there
  struct sigaction action = {};
  sigevent event = {};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGTERM;
  if (timer_create(CLOCK_MONOTONIC, &event, &fuse) != 0) return;
  if (sigaction(SIGTERM, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  action.sa_handler = on_sigterm;
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
}

}  // namespace

void delay_death(int descriptor) {
  listener.store(descriptor);
  if (descriptor < 0) return let_die();
  released.store(false);
  if (owner.exchange(getpid()) != getpid()) catch_sigterm();
  // Gloo aborts a rank that gets a longer message than it expects.
  static const std::terminate_handler previous = std::set_terminate([] {
    if (notify()) {
      for (int turn = 0; turn < 100 * kDelaySeconds && !released.load(); ++turn) usleep(10'000);
    }
    previous();
  });
}

bool is_terminated() { return terminated.load(); }

void let_die() {
  released.store(true);
  if (terminated.load()) kill(getpid(), SIGTERM);
}

void fail_at_exit() {
  static const pid_t failed = getpid();
  on_exit(
      [](int status, void*) {
        if (status != 0 || getpid() != failed) return;
        std::fflush(nullptr);
        _exit(1);
      },
      nullptr);
}

}  // namespace commcheck::host
