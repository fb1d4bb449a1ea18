// Cuts this rank's time into the program's steps, and each step into waiting and its own work.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <string>
#include <tuple>
#include <vector>

namespace commcheck::guard {

namespace py = pybind11;

// Its number, and its seconds: in all, waiting for other ranks, and of the rest, waiting for a CPU
// and running on one.
using Step = std::tuple<uint64_t, double, double, double, double>;

// A step is a backward pass that makes a collective. In a program without those, it ends when a
// line repeats a collective. Only the thread that begins the steps is timed.
class StepClock {
 public:
  static constexpr size_t kKept = 64;

  // `backward_pass` returns the id of the calling thread's, or -1.
  explicit StepClock(py::object backward_pass) : backward_pass_(std::move(backward_pass)) {}
  StepClock(const StepClock&) = delete;
  ~StepClock();

  // `place` stands for the line and the group.
  void note_call(uint64_t place, uint64_t arguments);
  // These may nest.
  void begin_wait();
  void end_wait();

  // For `gc.callbacks`. One in Python would swallow what a signal's handler raises in it.
  void note_collection(const std::string& phase, py::handle);

  bool is_waiting() const { return depth_ > 0; }
  // A clock that stands while the timed thread waits for other ranks. It goes back by the time for
  // which the thread had no CPU, once it has one again.
  double own_time() const;
  // The oldest comes first.
  std::vector<Step> latest() const;

  uint64_t number = 0;       // of the current step
  unsigned long thread = 0;  // the timed one, as Python names it
  double collected = 0;      // the seconds of the garbage collections that were noted

 private:
  bool repeats_line(uint64_t place, uint64_t arguments);
  void begin_step(bool in_backward);
  void account();
  // All the seconds for which the timed thread could run and had no CPU; 0 if Linux does not say.
  double cpu_delay() const;

  py::object backward_pass_;
  long last_pass_ = -1;
  size_t calls_outside_backward_ = 0;
  bool by_backward_ = false;
  std::vector<uint64_t> places_;  // of the current step
  uint64_t first_arguments_ = 0;  // of the calls in a row from the last place
  size_t calls_in_row_ = 0;

  int schedstat_ = -1;
  int depth_ = 0;
  double began_ = 0, accounted_ = 0, delay_read_at_ = 0, last_delay_ = 0, last_cpu_time_ = 0;
  double waited_ = 0, delayed_ = 0, computed_ = 0, collecting_since_ = 0;
  double own_ = 0;  // in all steps, until `accounted_`
  std::array<Step, kKept> ring_;
  size_t added_ = 0;
};

// Counts its lifetime as waiting.
class WaitScope {
 public:
  explicit WaitScope(StepClock& steps) : steps_(steps) { steps_.begin_wait(); }
  WaitScope(const WaitScope&) = delete;
  ~WaitScope() { steps_.end_wait(); }

 private:
  StepClock& steps_;
};

}  // namespace commcheck::guard
