#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "calls/python.h"
#include "links/flow.h"
#include "links/rounds.h"

namespace commcheck {
namespace {

using calls::without_gil;
using links::Flow;
using links::Rounds;
using links::Tree;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// How long `meet` waits, before the caller's own loop takes over.
constexpr double kFirstWait = 0.002;

py::list payloads_of(const links::Summary& verdict) {
  py::list payloads;
  for (const auto& each : verdict.payloads) payloads.append(py::bytes(each.second));
  return payloads;
}

py::object payloads(const Rounds& rounds) {
  return rounds.verdict() ? py::object(payloads_of(*rounds.verdict())) : py::none();
}

py::object meet(Rounds& rounds, uint64_t number, std::string_view signature,
                std::string_view payload, std::string_view site, int64_t source, bool failed) {
  rounds.post(number, {signature, payload, site}, source, failed);
  {
    py::gil_scoped_release release;
    rounds.wait(kFirstWait);
  }
  return payloads(rounds);
}

// A flow, and the Python buffers that it points into.
class PinnedFlow {
 public:
  using Hop = std::tuple<int, std::vector<int>, py::sequence, size_t>;

  explicit PinnedFlow(const std::vector<Hop>& hops) : flow_(pin(hops)) {}

  bool pump(double seconds) {
    return without_gil([&] { return flow_.pump(seconds); });
  }

  auto digests() const { return flow_.digests(); }

 private:
  std::vector<Flow::Hop> pin(const std::vector<Hop>& hops) {
    std::vector<Flow::Hop> pinned;
    for (const auto& [origin, targets, buffers, chunk_bytes] : hops) {
      pinned.push_back({origin, targets, {}, chunk_bytes});
      for (const py::object buffer : buffers) {
        const Bytes& bytes =
            buffers_.emplace_back(buffer, origin < 0 ? PyBUF_SIMPLE : PyBUF_WRITABLE);
        pinned.back().parts.push_back({bytes.data(), bytes.size()});
      }
    }
    return pinned;
  }

  std::deque<Bytes> buffers_;
  Flow flow_;
};

}  // namespace

void bind_links(py::module_ module) {
  py::class_<Tree>(module, "Tree")
      .def(py::init<int, const std::vector<int>&, double>())
      .def("decided", [](const Tree& self) { return self.verdict().first; })
      .def("close", &Tree::close)
      .def("closed", &Tree::closed)
      .def("failure", &Tree::failure)
      .def("wait_closed", &Tree::wait_closed, WithoutGil());

  py::class_<Rounds>(module, "TreeRounds")
      .def(py::init<host::Rounds*, Tree*, std::vector<uint32_t>>(), py::keep_alive<1, 2>(),
           py::keep_alive<1, 3>())
      .def("meet", &meet)
      .def("wait", &Rounds::wait, WithoutGil())
      .def("payloads", &payloads)
      .def("latest", [](const Rounds& self) {
        const auto [number, verdict] = self.latest();
        return py::make_tuple(number, payloads_of(verdict));
      });

  py::class_<PinnedFlow>(module, "Flow")
      .def(py::init<const std::vector<PinnedFlow::Hop>&>())
      .def("pump", &PinnedFlow::pump)
      .def("digests", &PinnedFlow::digests);
}

}  // namespace commcheck
