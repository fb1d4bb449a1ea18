#include "host/clock.h"

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <limits>

namespace commcheck::host {
namespace {

constexpr useconds_t kTick = 250'000;
constexpr double kLongestTick = 0.6;
constexpr double kNever = std::numeric_limits<double>::infinity();

// The clock cannot pass the ceiling until the ticker has run again. So a thread that resumes before
// the ticker does not see the suspension either.
std::atomic<double> ceiling{kNever};
std::atomic<double> suspended{0};
std::atomic<bool> started{false};

double monotonic() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void* tick(void*) {
  pthread_setname_np(pthread_self(), "commcheck-clock");
  while (true) {
    const double real = monotonic();
    const double now = std::min(real - suspended.load(), ceiling.load());
    suspended.store(real - now);
    ceiling.store(now + kLongestTick);
    usleep(kTick);
  }
}

// If no thread can be started, the clock is the monotonic one.
void start_ticker() {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] {
    ceiling.store(kNever);
    started.store(false);
  });
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  if (pthread_create(&thread, nullptr, tick, nullptr) == 0) pthread_detach(thread);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace

double running_time() {
  if (!started.load(std::memory_order_relaxed) && !started.exchange(true)) start_ticker();
  const double most = ceiling.load();  // first: a new ceiling comes with a new `suspended`
  return std::min(monotonic() - suspended.load(), most);
}

}  // namespace commcheck::host
