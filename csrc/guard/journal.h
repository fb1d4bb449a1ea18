// This rank's recent calls. Most are never looked at, so they become Python objects only on demand.
// Like all of this directory, it relies on the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "host/clock.h"
#include "host/guard_ledger.h"

namespace commcheck::guard {

namespace py = pybind11;

enum class State {
  kPending,  // known to be unfinished
  kUnseen,   // launched; whether it has finished cannot be seen cheaply
  kIdle,     // a Gloo send or receive that nobody waits for, which has no time-out
  kDone,
  kCutOff,  // the backend lost a connection, or timed out
};

// The numbering of the calls on which ranks must agree.
struct Numbering {
  uint64_t base = 0;  // of the keys of its hashes
  uint64_t count = 0;
  py::object ledger = py::none();  // once the ranks have met
};

// What all repetitions of a call share.
struct CallKind {
  py::object owner, ranks, description, site;
  Numbering* sequence;  // in `owner`
  uint64_t required_hash, optional_hash, balance, label;
  py::bytes logged;  // the four parts of its text in the call log, or nothing
};

struct Entry {
  Entry(std::shared_ptr<const CallKind> subject, uint64_t number);

  host::CallHashes hashes() const;
  void set_state(State next);
  uint64_t key() const { return subject->sequence->base + number; }

  std::shared_ptr<const CallKind> subject;
  uint64_t number;
  uint64_t previous = 0;  // see CallHashes
  double started;
  double ended = 0;  // when its end was first seen
  State state = State::kPending;
  bool held = false;  // strict mode is keeping it from the backend, or its result from the program
  bool launched = false;
  bool settled = false;           // nothing is left to find out
  std::optional<double> timeout;  // its own
  py::object error = py::none();  // the backend's
  py::object fault = py::none();
};

using EntryPtr = std::shared_ptr<Entry>;

class EntryRing {
 public:
  // It keeps `capacity` entries, and the last of each sequence.
  explicit EntryRing(size_t capacity) : ring_(capacity) {}

  // A `number` of 0 stands for the next one.
  EntryPtr add(std::shared_ptr<const CallKind> subject, uint64_t number, State state);

  // Lets go of a sequence's last entry, once it has left the ring.
  void forget(const Numbering& sequence);

  EntryPtr find(uint64_t key) const;
  // The oldest comes first in these.
  std::vector<EntryPtr> latest(size_t count) const;
  std::vector<EntryPtr> up_to(const Numbering& sequence, uint64_t number, size_t count) const;

  // Each sequence has at most one fresh entry, which the monitor has yet to look at.
  void refresh(EntryPtr entry);
  std::vector<EntryPtr> fresh() const;
  // Takes those of all other sequences.
  std::vector<EntryPtr> take_fresh(const std::vector<const Numbering*>& except);

 private:
  std::vector<EntryPtr> ring_;
  size_t added_ = 0;
  std::unordered_map<const Numbering*, EntryPtr> last_, fresh_;
};

}  // namespace commcheck::guard
