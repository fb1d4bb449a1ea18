#include <pybind11/stl.h>

#include <deque>
#include <system_error>

#include "bindings/bindings.h"
#include "host/clock.h"
#include "host/exit.h"
#include "host/process.h"
#include "host/stream.h"

namespace commcheck {
namespace {

using host::Rounds;
using host::Segment;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// A source below this asks for every member's payload. See _protocol/record.py.
constexpr long kNobody = -1;

std::string_view view(const py::bytes& bytes) {
  return {PyBytes_AS_STRING(bytes.ptr()), static_cast<size_t>(PyBytes_GET_SIZE(bytes.ptr()))};
}

// The payloads asked for, if the round is complete and every record is intact and has this
// signature. Anything else is left to the verdict function in Python.
py::object unanimous_payloads(const Rounds& rounds, const py::bytes& signature, long source) {
  if (!rounds.complete()) return py::none();
  py::list payloads;
  host::RecordSlot copy;
  for (size_t member = 0; member < rounds.size(); ++member) {
    const auto record = rounds.read(member, copy);
    if (!record || record->signature != view(signature)) return py::none();
    if (source < kNobody || source == static_cast<long>(member)) {
      payloads.append(py::bytes(record->payload));
    }
  }
  return std::move(payloads);
}

py::object meet(Rounds& rounds, const py::bytes& signature, const py::bytes& payload,
                const py::bytes& site, long source) {
  rounds.post({view(signature), view(payload), view(site)});
  if (!rounds.spin()) {
    py::gil_scoped_release release;
    rounds.wait(0.002);
  }
  return unanimous_payloads(rounds, signature, source);
}

py::object read_record(const Rounds& rounds, size_t member) {
  host::RecordSlot copy;
  const auto record = rounds.read(member, copy);
  if (!record) return py::none();
  return py::make_tuple(py::bytes(record->signature), py::bytes(record->payload),
                        py::bytes(record->site));
}

// A stream, and the Python buffers that it points into.
class PinnedStream {
 public:
  using Channel = std::tuple<size_t, std::vector<size_t>, size_t, py::sequence, size_t>;

  PinnedStream(const Rounds& rounds, const std::vector<Channel>& channels)
      : stream_(rounds, pin(rounds, channels)) {}

  bool pump(double seconds) { return stream_.pump(seconds); }

  py::list digests() const {
    py::list rows;
    for (const auto& channel : stream_.channels()) rows.append(py::cast(channel.digests));
    return rows;
  }

 private:
  std::vector<host::Stream::Channel> pin(const Rounds& rounds,
                                         const std::vector<Channel>& channels) {
    std::vector<host::Stream::Channel> pinned;
    for (const auto& [writer, readers, label, buffers, chunk_bytes] : channels) {
      const int access = writer == rounds.own() ? PyBUF_SIMPLE : PyBUF_WRITABLE;
      pinned.push_back({writer, readers, label, {}, chunk_bytes});
      for (const py::object buffer : buffers) {
        const Bytes& bytes = buffers_.emplace_back(buffer, access);
        pinned.back().parts.push_back({bytes.data(), bytes.size()});
      }
    }
    return pinned;
  }

  std::deque<Bytes> buffers_;
  host::Stream stream_;
};

}  // namespace

void bind_host(py::module_ module) {
  py::register_local_exception<std::system_error>(module, "SegmentError", PyExc_OSError);
  module.def("prefer_huge_pages", [](py::handle buffer) {
    const Bytes bytes(buffer, PyBUF_WRITABLE);
    host::prefer_huge_pages(bytes.data(), bytes.size());
  });
  // Without pybind11's dispatch, which would cost the fastest calls several times the reading.
  static PyMethodDef running_time = {
      "running_time", [](PyObject*, PyObject*) { return PyFloat_FromDouble(host::running_time()); },
      METH_NOARGS, nullptr};
  module.attr("running_time") =
      py::reinterpret_steal<py::object>(PyCFunction_New(&running_time, nullptr));
  module.def("fingerprint", &host::fingerprint);
  module.def("is_writable", &host::is_writable);
  module.def("delay_death", &host::delay_death);
  module.def("let_die", &host::let_die);
  module.def("fail_at_exit", &host::fail_at_exit);
  // Python 3.11 makes a frame's object on demand, which can start the collector. If a finalizer
  // then lets that frame's thread run on, the object points to freed memory. So all are made at
  // once.
  module.def("thread_frames", [](const py::object& thread) {
    struct CollectorPause {
      const bool was_on = PyGC_Disable();
      ~CollectorPause() {
        if (was_on) PyGC_Enable();
      }
    } const pause;
    const py::dict frames = py::handle(PySys_GetObject("_current_frames"))();
    for (const auto& [ident, innermost] : frames) {
      if (!thread.is_none() && !thread.equal(ident)) continue;
      for (auto frame = py::reinterpret_borrow<py::object>(innermost); frame;) {
        PyFrameObject* outer = PyFrame_GetBack(reinterpret_cast<PyFrameObject*>(frame.ptr()));
        frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(outer));
      }
    }
    return frames;
  });
  module.def("is_terminated", &host::is_terminated);
  module.attr("LONGEST_DELAY") = host::kDelaySeconds;
  module.def("listens_on", &host::listens_on);
  module.def("park_instead_of_abort", &host::park_instead_of_abort);

  py::class_<Segment, std::shared_ptr<Segment>>(module, "Segment")
      .def(py::init<std::string, size_t, size_t, size_t>())
      .def("token", &Segment::token)
      .def("unlink", &Segment::unlink);

  py::class_<Rounds>(module, "SegmentRounds")
      .def(py::init<std::shared_ptr<Segment>, std::vector<size_t>>())
      .def("meet", &meet)
      .def("post",
           [](Rounds& self, const py::bytes& signature, const py::bytes& payload,
              const py::bytes& site) { self.post({view(signature), view(payload), view(site)}); })
      .def("wait", &Rounds::wait, WithoutGil())
      .def("unanimous_payloads", &unanimous_payloads)
      .def("read", &read_record)
      .def("number", &Rounds::number)
      .def("closed", &Rounds::closed)
      .def("give_up", &Rounds::give_up)
      .def("close", &Rounds::close)
      .def("arrived", &Rounds::arrived)
      .def("alive", &Rounds::alive)
      .def("publish", &Rounds::publish)
      .def("wait_published", &Rounds::wait_published, WithoutGil())
      .def("published", [](Rounds& self) { return py::bytes(self.published()); })
      .def("claim", &Rounds::claim)
      .def("set_exit_reason", &Rounds::set_exit_reason)
      .def("exit_reason",
           [](Rounds& self, size_t member) { return py::bytes(self.exit_reason(member)); })
      .def("propose_report", &Rounds::propose_report)
      .def("report", [](Rounds& self) { return py::bytes(self.report()); });

  py::class_<PinnedStream>(module, "Stream")
      .def(py::init<const Rounds&, const std::vector<PinnedStream::Channel>&>(),
           py::keep_alive<1, 2>())
      .def("pump", &PinnedStream::pump, WithoutGil())
      .def("digests", &PinnedStream::digests);
}

}  // namespace commcheck
