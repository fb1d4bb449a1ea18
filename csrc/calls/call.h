// A checked call on one host without Python's `Call`, which costs many times a round.
//
// It posts the records and moves the bytes that a `Call` would, so each rank chooses for itself.
// It judges nothing: when a wait is long or anything is wrong, it makes a `Call` for the part that
// it has reached, and that keeps the deadline, tells the watcher and raises the verdict.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <functional>
#include <unordered_map>

#include "host/round.h"
#include "reduce/reduce.h"

namespace commcheck::calls {

namespace py = pybind11;

inline py::object own(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Without the tuple that pybind11 builds.
template <typename... Handles>
py::object invoke(py::handle function, const Handles&... arguments) {
  PyObject* stack[] = {nullptr, py::handle(arguments).ptr()...};
  return own(PyObject_Vectorcall(function.ptr(), stack + 1,
                                 sizeof...(arguments) | PY_VECTORCALL_ARGUMENTS_OFFSET, nullptr));
}

inline py::handle intern(const char* name) { return PyUnicode_InternFromString(name); }

inline std::string_view view(py::handle bytes) {
  return {PyBytes_AS_STRING(bytes.ptr()), static_cast<size_t>(PyBytes_GET_SIZE(bytes.ptr()))};
}

// What _ops/native.py lends. It lives as long as the process.
struct Helpers {
  explicit Helpers(py::object all);

  py::object all;  // for those that are seldom needed
  py::object declined, hooks, communicator_of, rounds_type, dumps, load;
  size_t record_room;

  struct Site {
    py::object code, name;
    int instruction = 0;
  };
  std::array<Site, 64> sites;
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
};

enum Step { kAllocate, kConfirm, kUnpickle };

// One rank's state in one group. The communicator's turn guards it.
struct Group {
  explicit Group(py::handle comm);

  py::object host;
  host::Rounds& rounds;
  py::object acquire, release, group_ranks;
  std::string sequence;  // its name in the log of calls
  size_t share;          // of a record, when all ranks have a payload
  std::unique_ptr<host::RecordSlot[]> copies;
  std::vector<std::string_view> payloads;  // of the last round
  std::string key;
  std::unordered_map<std::string, Kind> kinds;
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
  host::Rounds& rounds() const { return group_->rounds; }

  // The group rank of a global rank or of None. False if that is for Python to find or refuse.
  bool find_root(py::handle rank, long& root) const;
  // Null if the call is left to Python.
  const Kind* describe(long root, const ArrayView* array = nullptr, py::handle op = Py_None);

  // A round is `post`, then `await`, which returns every rank's payload once all have agreed.
  void post(std::string_view payload = {}) { post(kind_->signature, payload); }
  void post(Step step, std::string_view payload = {});
  const std::vector<std::string_view>& await();
  // Runs `pump(seconds)` without the GIL until it is true.
  void move(const std::function<bool(double)>& pump);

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
  void post(py::handle signature, std::string_view payload);
  bool read_unanimous();
  py::object find_site();
  const py::object& resumed();

  const py::handle name_, timeout_, tag_;
  py::object comm_, py_rounds_, site_, resumed_, payloads_;
  py::handle signature_;
  Group* group_ = nullptr;
  Kind* kind_ = nullptr;
  double started_ = 0;
  bool all_present_ = false;
};

}  // namespace commcheck::calls
