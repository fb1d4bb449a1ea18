#include "guard/steps.h"

#include <fcntl.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "host/clock.h"

namespace commcheck::guard {
namespace {

constexpr size_t kMostCallsInStep = 4096;
constexpr size_t kMostPlaces = 64;
constexpr double kDelayInterval = 500e-6;  // reading the delay costs a system call

double cpu_time() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

}  // namespace

StepClock::~StepClock() {
  if (schedstat_ >= 0) close(schedstat_);
}

void StepClock::note_call(uint64_t place, uint64_t arguments) {
  if (const long pass = backward_pass_().cast<long>(); pass != -1) {
    calls_outside_backward_ = 0;
    if (std::exchange(last_pass_, pass) != pass) begin_step(true);
  } else if (!by_backward_ || ++calls_outside_backward_ > kMostCallsInStep) {
    if (repeats_line(place, arguments)) begin_step(false);
  }
}

bool StepClock::repeats_line(uint64_t place, uint64_t arguments) {
  // A loop over a model's gradients is within one step.
  const bool same_line = !places_.empty() && places_.back() == place;
  if (same_line && arguments != first_arguments_ && ++calls_in_row_ < kMostCallsInStep)
    return false;
  first_arguments_ = arguments;
  calls_in_row_ = 0;
  const bool repeats = places_.size() == kMostPlaces ||
                       std::find(places_.begin(), places_.end(), place) != places_.end();
  if (repeats) places_.clear();
  places_.push_back(place);
  return repeats;
}

void StepClock::begin_step(bool in_backward) {
  const bool same_kind = std::exchange(by_backward_, in_backward) == in_backward;
  const unsigned long caller = PyThread_get_thread_ident();
  const bool same_thread = std::exchange(thread, caller) == caller;
  if (!same_thread) {
    if (schedstat_ >= 0) close(schedstat_);
    schedstat_ = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
    last_delay_ = cpu_delay();
    last_cpu_time_ = cpu_time();
  }
  account();
  if (same_kind && same_thread) {
    ring_[added_++ % kKept] = {number, accounted_ - began_, waited_, delayed_, computed_};
  } else {
    added_ = 0;
  }
  ++number;
  began_ = accounted_;
  waited_ = delayed_ = computed_ = 0;
  depth_ = 0;  // an exception may have skipped the end of a wait
}

void StepClock::begin_wait() {
  if (PyThread_get_thread_ident() != thread) return;
  if (depth_ == 0) account();
  ++depth_;
}

void StepClock::end_wait() {
  if (PyThread_get_thread_ident() != thread || depth_ == 0) return;
  if (depth_ == 1) account();
  --depth_;
}

void StepClock::note_collection(const std::string& phase, py::handle) {
  const double now = own_time();
  const double since = std::exchange(collecting_since_, phase == "start" ? now : 0);
  if (phase != "start" && since) collected += now - since;
}

void StepClock::account() {
  const double now = host::running_time(), seconds = now - std::exchange(accounted_, now);
  (depth_ > 0 ? waited_ : own_) += seconds;
  if (now - delay_read_at_ < kDelayInterval) return;
  delay_read_at_ = now;
  const double delay = cpu_delay(), added = delay - std::exchange(last_delay_, delay);
  const double time = cpu_time(), ran = time - std::exchange(last_cpu_time_, time);
  if (depth_ > 0) return;
  computed_ += ran;
  const double lost = std::clamp(added, 0.0, std::max(seconds, 0.0));
  delayed_ += lost;
  own_ -= lost;
}

double StepClock::own_time() const {
  if (depth_ > 0) return own_;
  return own_ + (host::running_time() - accounted_) - (cpu_delay() - last_delay_);
}

double StepClock::cpu_delay() const {
  char text[80] = {};  // nanoseconds on a CPU, nanoseconds in a run queue, and time slices
  if (schedstat_ < 0 || pread(schedstat_, text, sizeof text - 1, 0) <= 0) return 0;
  const char* second = std::strchr(text, ' ');
  return second ? static_cast<double>(std::strtoull(second, nullptr, 10)) * 1e-9 : 0;
}

std::vector<Step> StepClock::latest() const {
  std::vector<Step> steps;
  for (size_t age = std::min(added_, kKept); age > 0; --age) {
    steps.push_back(ring_[(added_ - age) % kKept]);
  }
  return steps;
}

}  // namespace commcheck::guard
