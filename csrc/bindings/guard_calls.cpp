#include <pybind11/native_enum.h>
#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "bindings/mark.h"
#include "guard/arena.h"
#include "guard/route.h"
#include "guard/signature.h"

namespace commcheck {
namespace {

using namespace guard;

template <py::object CallKind::* field>
py::object of_subject(const Entry& entry) {
  return (*entry.subject).*field;
}

void bind_journal(py::module_& module) {
  py::native_enum<State>(module, "State", "enum.Enum")
      .value("PENDING", State::kPending)
      .value("UNSEEN", State::kUnseen)
      .value("IDLE", State::kIdle)
      .value("DONE", State::kDone)
      .value("CUT_OFF", State::kCutOff)
      .finalize();

  py::class_<Numbering>(module, "Numbering")
      .def(py::init<uint64_t>())
      .def_readonly("base", &Numbering::base)
      .def_readwrite("count", &Numbering::count)
      .def_readwrite("ledger", &Numbering::ledger);

  py::class_<CallKind, std::shared_ptr<CallKind>>(module, "CallKind")
      .def(py::init([](py::object owner, py::object ranks, py::object description, py::object site,
                       uint64_t required_hash, uint64_t optional_hash, uint64_t balance,
                       uint64_t label, py::bytes logged) {
        Numbering* sequence = &owner.cast<Numbering&>();
        return share(CallKind{owner, ranks, description, site, sequence, required_hash,
                              optional_hash, balance, label, logged});
      }));

  py::class_<Entry, EntryPtr>(module, "Entry")
      .def(py::init<std::shared_ptr<CallKind>, uint64_t>())
      .def_property_readonly("sequence", &of_subject<&CallKind::owner>)
      .def_property_readonly("ranks", &of_subject<&CallKind::ranks>)
      .def_property_readonly("description", &of_subject<&CallKind::description>)
      .def_property_readonly("site", &of_subject<&CallKind::site>)
      .def_property_readonly("key", &Entry::key)
      .def_property_readonly(
          "hashes", [](const Entry& self) { return py::tuple(py::cast(fields_of(self.hashes()))); })
      .def_readonly("number", &Entry::number)
      .def_readwrite("started", &Entry::started)
      .def_readwrite("previous", &Entry::previous)
      .def_readonly("ended", &Entry::ended)
      .def_property(
          "state", [](const Entry& self) { return self.state; }, &Entry::set_state)
      .def_readwrite("held", &Entry::held)
      .def_readwrite("launched", &Entry::launched)
      .def_readwrite("settled", &Entry::settled)
      .def_readwrite("timeout", &Entry::timeout)
      .def_readwrite("error", &Entry::error)
      .def_readwrite("fault", &Entry::fault);

  py::class_<EntryRing, std::shared_ptr<EntryRing>>(module, "EntryRing")
      .def(py::init<size_t>())
      .def("add", [](EntryRing& self, std::shared_ptr<CallKind> subject, uint64_t number,
                     State state) { return self.add(std::move(subject), number, state); })
      .def("forget", &EntryRing::forget)
      .def("find", &EntryRing::find)
      .def("latest", &EntryRing::latest)
      .def("up_to", &EntryRing::up_to)
      .def("refresh", &EntryRing::refresh)
      .def("fresh", &EntryRing::fresh)
      .def("take_fresh", &EntryRing::take_fresh);
}

void bind_steps(py::module_& module) {
  py::class_<StepClock, std::shared_ptr<StepClock>>(module, "StepClock")
      .def(py::init<py::object>())
      .def_readonly("number", &StepClock::number)
      .def_readonly("thread", &StepClock::thread)
      .def_readonly("collected", &StepClock::collected)
      .def("note_collection", &StepClock::note_collection)
      .def("note_call", &StepClock::note_call)
      .def("begin_wait", &StepClock::begin_wait)
      .def("end_wait", &StepClock::end_wait)
      .def("is_waiting", &StepClock::is_waiting)
      .def("own_time", &StepClock::own_time)
      .def("latest", &StepClock::latest);
}

void bind_route(py::module_& module) {
  py::class_<Followed>(module, "Followed")
      .def_readonly("work", &Followed::work)
      .def_readonly("entry", &Followed::entry)
      .def_readonly("group", &Followed::group)
      .def_readonly("opaque", &Followed::opaque)
      .def_readonly("since", &Followed::since)
      .def_readwrite("then", &Followed::then)
      .def_readwrite("future", &Followed::future)
      .def_readwrite("abandoned", &Followed::abandoned);

  py::class_<WorkTable, std::shared_ptr<WorkTable>>(module, "WorkTable")
      .def(py::init<py::object, py::object, std::shared_ptr<StepClock>>())
      .def_readonly("steps", &WorkTable::steps)
      .def_readonly("followed", &WorkTable::followed)
      .def("follow", &WorkTable::follow)
      .def("finishes_at_once", &WorkTable::finishes_at_once);

  py::native_enum<Completion>(module, "Completion", "enum.Enum")
      .value("NOTHING", Completion::kNothing)
      .value("RETURN", Completion::kReturn)
      .value("WAIT", Completion::kWait)
      .value("PROGRESS", Completion::kProgress)
      .finalize();

  py::class_<Route>(module, "Route")
      .def(py::init<std::shared_ptr<EntryRing>, std::shared_ptr<WorkTable>,
                    std::shared_ptr<CallKind>, py::object, Completion, std::optional<double>, bool,
                    py::object, py::object, py::object, py::object, py::object>(),
           py::arg("journal"), py::arg("works"), py::arg("subject"), py::arg("group"),
           py::arg("completion"), py::arg("timeout"), py::arg("plain"), py::arg("compare"),
           py::arg("react"), py::arg("explain"), py::arg("on_followed"), py::arg("then"))
      .def_readwrite("before_launch", &Route::before_launch)
      .def_readwrite("after_launch", &Route::after_launch)
      .def("run", &Route::run);
}

}  // namespace

void bind_guard_calls(py::module_ module) {
  bind_journal(module);
  bind_steps(module);
  bind_route(module);
  module.attr("BYTES_PER_FRAME") = kBytesPerFrame;
  module.def("stack_key", [](int depth, py::handle is_users, py::handle outer_frame) {
    return py::bytes(stack_key(depth, is_users, outer_frame));
  });
  py::class_<Signer>(module, "Signer")
      .def(py::init<py::object, py::type, py::type, py::object>(), py::arg("is_users"),
           py::arg("tensor"), py::arg("ignored"), py::arg("outer_frame") = py::none())
      .def("sign", &Signer::sign);
}

}  // namespace commcheck
