// The way of a collective through the guard. Python plans it once; its repetitions run only this.
#pragma once

#include "guard/journal.h"
#include "guard/steps.h"

namespace commcheck::guard {

// A work of Gloo's that may be unfinished.
struct Followed {
  py::object work;
  EntryPtr entry;
  py::object group;  // a weak reference
  bool opaque;       // it shows no progress, and cannot be waited for in slices
  double since = host::running_time();
  py::object then = py::none();    // for the thread whose wait succeeds
  py::object future = py::none();  // stands in for the work's own
  bool abandoned = false;
};

class WorkTable {
 public:
  // `wait` takes a work and `slice`, and raises if the work has failed or is not finished by then.
  WorkTable(py::object wait, py::object slice, std::shared_ptr<StepClock> steps)
      : steps(std::move(steps)), wait_(std::move(wait)), slice_(std::move(slice)) {}

  // Returns the Followed.
  py::object follow(py::object work, EntryPtr entry, py::object group, bool opaque);

  // The usual end of a work: it succeeds within one slice, and nothing is left to do.
  bool finishes_at_once(py::handle work);

  py::dict followed;  // by the id of the work
  std::shared_ptr<StepClock> steps;

 private:
  py::object wait_, slice_;
};

// What the guard can learn of a call once it is launched.
enum class Completion {
  kNothing,
  kReturn,    // it is over when the launch returns
  kWait,      // the end of a wait for its work
  kProgress,  // also whether its work is complete
};

struct Route {
  // Numbers and posts the call, then returns `launch(*arguments)`. That is the work, or a tuple
  // that ends in it, which `unbox` converts.
  py::object run(py::handle unbox, py::handle launch, const py::args& arguments) const;
  py::object start(const EntryPtr& entry, py::handle unbox, py::handle launch,
                   const py::args& arguments) const;

  std::shared_ptr<EntryRing> journal;
  std::shared_ptr<WorkTable> works;
  std::shared_ptr<const CallKind> subject;
  py::object group;
  Completion completion;
  std::optional<double> timeout;
  bool plain;  // whether posting is all that `compare` would do

  py::object compare;      // posts an entry; also gets a function that launches the call at once
  py::object react;        // to an entry and the findings of its post
  py::object explain;      // an entry and the error of its launch
  py::object on_followed;  // if not None, gets a work that is followed
  py::object then;         // if not None, gets the entry, and its work and Followed or None

  // For a call on a GPU, else None. Both get the entry, and the second also its work or None.
  py::object before_launch = py::none(), after_launch = py::none();
};

}  // namespace commcheck::guard
