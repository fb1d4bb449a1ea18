#include "guard/route.h"

namespace commcheck::guard {
namespace {

py::object id(py::handle object) {
  return py::reinterpret_steal<py::object>(PyLong_FromVoidPtr(object.ptr()));
}

py::object work_in(const py::object& result, py::handle unbox) {
  py::object work = result;
  if (PyTuple_Check(result.ptr())) work = py::tuple(result)[PyTuple_GET_SIZE(result.ptr()) - 1];
  return work.is_none() ? work : unbox(work);
}

}  // namespace

py::object WorkTable::follow(py::object work, EntryPtr entry, py::object group, bool opaque) {
  const py::object key = id(work);
  py::object added =
      py::cast(Followed{std::move(work), std::move(entry), std::move(group), opaque});
  followed[key] = added;
  return added;
}

bool WorkTable::finishes_at_once(py::handle work) {
  const py::object key = id(work);
  const auto found = py::reinterpret_borrow<py::object>(PyDict_GetItem(followed.ptr(), key.ptr()));
  if (!found) return false;
  const auto& own = found.cast<const Followed&>();
  if (own.opaque || !own.then.is_none() || own.entry->state != State::kPending) return false;
  try {
    const WaitScope waiting(*steps);
    wait_(work, slice_);
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return false;  // a failed work raises again
  }
  if (!own.entry->fault.is_none()) return false;
  own.entry->set_state(State::kDone);
  if (PyDict_DelItem(followed.ptr(), key.ptr()) != 0) PyErr_Clear();  // the monitor was first
  return true;
}

py::object Route::run(py::handle unbox, py::handle launch, const py::args& arguments) const {
  works->steps->note_call(subject->label ^ subject->sequence->base, subject->required_hash);
  const EntryPtr entry = journal->add(subject, 0, State::kPending);
  entry->timeout = timeout;
  const py::object& ledger = subject->sequence->ledger;
  if (!plain || ledger.is_none()) {
    const auto result = std::make_shared<py::object>();
    const auto once = [this, entry, unbox, launch, result, args = arguments] {
      if (!*result) *result = start(entry, unbox, launch, args);
    };
    compare(entry, py::cpp_function(once));
    once();
    return *result;
  }
  const int findings = ledger.cast<host::Ledger&>().post(entry->hashes());
  if (findings & host::kDiffers) react(entry, findings);
  py::object result = start(entry, unbox, launch, arguments);
  // Only now, since a signal's handler may raise in any Python code.
  if (findings && !(findings & host::kDiffers)) react(entry, findings);
  return result;
}

py::object Route::start(const EntryPtr& entry, py::handle unbox, py::handle launch,
                        const py::args& arguments) const {
  const bool on_gpu = !before_launch.is_none();
  if (on_gpu) before_launch(entry);
  const bool may_block = completion != Completion::kProgress;
  if (may_block) works->steps->begin_wait();
  const auto result =
      py::reinterpret_steal<py::object>(PyObject_Call(launch.ptr(), arguments.ptr(), nullptr));
  if (may_block) works->steps->end_wait();
  if (!result) {
    py::error_already_set error;
    if (error.matches(PyExc_Exception)) explain(entry, error.value());
    throw error;
  }
  entry->launched = true;

  py::object work = py::none(), followed = py::none();
  if (completion >= Completion::kWait || !then.is_none() || on_gpu) work = work_in(result, unbox);
  if (completion != Completion::kProgress || work.is_none()) {
    entry->set_state(completion == Completion::kReturn ? State::kDone : State::kUnseen);
  }
  if (completion >= Completion::kWait && !work.is_none()) {
    followed = works->follow(work, entry, group, completion == Completion::kWait);
    if (!on_followed.is_none()) on_followed(work);
  }
  if (on_gpu) after_launch(entry, work);
  if (!then.is_none()) then(entry, work, followed);
  return result;
}

}  // namespace commcheck::guard
