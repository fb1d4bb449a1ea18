// A checked call without Python's `Call`, which costs many times a round.
//
// It posts the records and moves the bytes that a `Call` would, so each rank chooses for itself.
// It judges nothing: when a wait is long or anything is wrong, it makes a `Call` for the part that
// it has reached, and that keeps the deadline, tells the watcher and raises the verdict.
#pragma once

#include <array>
#include <functional>
#include <unordered_map>

#include "calls/python.h"
#include "links/rounds.h"
#include "reduce/reduce.h"

namespace commcheck::calls {

using links::kEverybody;
using links::kNobody;
using links::kTotal;

// What _ops/native.py lends. It lives as long as the process.
struct Helpers {
  explicit Helpers(py::object all);

  py::object all;  // for those that are seldom needed
  py::object declined, hooks, communicator_of, host_rounds_type, link_rounds_type, dumps, load;

  struct Site {
    py::object code, name;
    int instruction = 0;
  };
  std::array<Site, 64> sites;
};

// As in _transport/routing.py and native_route.py.
struct Leg {
  struct Hop {
    size_t sender, first_receiver;
    int64_t weight;
    int origin;  // a socket on links, and a member on the host
    std::vector<int> targets;
    size_t chunk_bytes;
  };
  py::object part;  // what the rank is said to be doing on links; None on the host
  std::vector<Hop> hops;
};

struct Route {
  bool known = false;
  std::vector<Leg> legs;
};

// What calls with equal arguments have in common.
struct Kind {
  py::object signature;  // null if such calls are left to Python
  py::object dtype;      // held, since its address is in the key
  py::object empty;      // makes another such array
  size_t itemsize = 0;
  bool complex = false;
  std::optional<reduce::Kernel> kernel;
  std::array<py::object, 3> steps = {};  // their signatures
  Route route = {};
};

enum Step { kAllocate, kConfirm, kUnpickle };

// One rank's state in one group. The communicator's turn guards it.
struct Group {
  Group(py::handle comm, py::object rounds);

  py::object rounds;               // holds the next two
  host::Rounds* host = nullptr;    // null for a rank that is alone on its host
  links::Rounds* links = nullptr;  // null on one host
  size_t me, size;
  py::object acquire, release, group_ranks;
  std::string sequence;  // its name in the log of calls
  size_t room;           // of a record, for a broadcast
  size_t share;          // and when all ranks have a payload
  std::unique_ptr<host::RecordSlot[]> copies;
  std::vector<std::string_view> payloads;  // of the last round
  std::string key;
  std::unordered_map<std::string, Kind> kinds;
  size_t hops = 0;  // of their routes
};

struct ArrayView;

class Call {
 public:
  static constexpr long kNoRoot = -1;
  // How long it waits or moves bytes alone. Handing over costs about a hundredth of that.
  static constexpr double kAlone = 0.002;

  Call(Helpers& helpers, py::handle name, py::handle timeout, py::handle tag)
      : helpers(helpers), name_(name), timeout_(timeout), tag_(tag) {}

  // Returns the result of `body`, which returns null to decline. It may only before it posts.
  template <typename Body>
  py::object run(py::handle group, Body body) {
    if (!begin(group)) return helpers.declined;
    py::object result;
    try {
      result = body();
    } catch (py::error_already_set& error) {
      fail(error);
      throw;
    } catch (const std::exception& error) {
      const bool no_memory = dynamic_cast<const std::bad_alloc*>(&error);
      py::set_error(no_memory ? PyExc_MemoryError : PyExc_RuntimeError, error.what());
      py::error_already_set raised;
      fail(raised);
      throw raised;
    }
    end(bool(result));
    return result ? result : helpers.declined;
  }

  Group& group() const { return *group_; }
  py::handle comm() const { return comm_; }
  Kind& kind() const { return *kind_; }
  host::Rounds& host() const { return *group_->host; }
  bool is_on_links() const { return group_->links && !in_store_; }

  // The group rank of a global rank or of None. False if that is for Python to find or refuse.
  bool find_root(py::handle rank, long& root) const;
  // Null if the call is left to Python.
  const Kind* describe(long root, const ArrayView* array = nullptr, py::handle op = Py_None);

  // A round is `post`, then `await`, which returns the payloads of `source` once all have agreed.
  // The payload must last until then.
  void post(int64_t source, std::string_view payload = {}) {
    post(kind_->signature, source, payload);
  }
  void post_step(Step step, int64_t source = kNobody, std::string_view payload = {});
  const std::vector<std::string_view>& await();
  // Runs `pump(seconds)` without the GIL until it is true. `part` is that of a leg.
  void move(const std::function<bool(double)>& pump, py::handle part = Py_None);

  // Calls a helper with the `Call`.
  template <typename... Arguments>
  py::object continue_in(const char* helper, Arguments&&... arguments) {
    return helpers.all.attr(helper)(resumed(), std::forward<Arguments>(arguments)...);
  }
  // The same, for a helper whose first round is the one that was last posted here.
  template <typename... Arguments>
  py::object hand_over(const char* helper, Arguments&&... arguments) {
    py_rounds_.attr("posted") = signature_;
    return continue_in(helper, std::forward<Arguments>(arguments)...);
  }

  Helpers& helpers;
  bool overwrites_input = false;  // so that an error must say that it is lost

 private:
  bool begin(py::handle group);
  void end(bool made);
  void fail(py::error_already_set& error);
  void post(py::handle signature, int64_t source, std::string_view payload);
  void log_once();
  bool await_on_host();
  bool await_on_links();
  py::object find_site();
  const py::object& resumed();

  const py::handle name_, timeout_, tag_;
  py::object comm_, py_rounds_, site_, resumed_, payloads_;
  py::handle signature_;
  std::string_view payload_;
  int64_t source_ = kNobody;
  Group* group_ = nullptr;
  Kind* kind_ = nullptr;
  double started_ = 0;
  bool all_present_ = false;
  bool midway_ = false;    // as that of a `Call`
  bool in_store_ = false;  // the group has given up its links during this call
};

}  // namespace commcheck::calls
