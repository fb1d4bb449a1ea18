#include <pybind11/stl.h>

#include <system_error>

#include "bindings/bindings.h"
#include "links/flow.h"
#include "links/tree.h"

namespace commcheck {
namespace {

using links::Flow;
using links::Tree;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// How long `meet` waits, before the caller's own loop takes over.
constexpr double kFirstWait = 0.002;

py::object payloads_of(std::string_view frame, uint64_t number) {
  const auto verdict = links::decode(frame, number);
  if (!verdict || !verdict->unanimous) return py::none();
  py::list payloads;
  for (const auto& each : verdict->payloads) payloads.append(py::bytes(each.second));
  return std::move(payloads);
}

py::object meet(Tree& tree, uint64_t number, std::string signature, int64_t source,
                const py::list& group_ranks, const py::object& payloads) {
  links::Summary own{!payloads.is_none(), source, std::move(signature), {}};
  for (size_t i = 0; own.unanimous && i < group_ranks.size(); ++i) {
    own.add(group_ranks[i].cast<uint32_t>(), Bytes(payloads.cast<py::list>()[i]).view());
  }
  bool over;
  {
    py::gil_scoped_release release;
    tree.post(number, std::move(own));
    over = tree.wait(kFirstWait);
  }
  return over ? payloads_of(tree.verdict().second, number) : py::none();
}

// A flow, and the Python buffers that it points into.
class PinnedFlow {
 public:
  using Hop = std::tuple<int, std::vector<int>, py::sequence, size_t>;

  explicit PinnedFlow(const std::vector<Hop>& hops) : flow_(pin(hops)) {}

  bool pump(double seconds) {
    try {
      py::gil_scoped_release release;
      return flow_.pump(seconds);
    } catch (const std::system_error& error) {
      errno = error.code().value();
      PyErr_SetFromErrno(PyExc_OSError);
      throw py::error_already_set();
    }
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
  module.def("payloads_of", &payloads_of);

  py::class_<Tree>(module, "Tree")
      .def(py::init<int, const std::vector<int>&, double>())
      .def("meet", &meet)
      .def("wait", &Tree::wait, WithoutGil())
      .def("verdict",
           [](const Tree& self) {
             const auto [number, frame] = self.verdict();
             return py::make_tuple(number, py::bytes(frame));
           })
      .def("close", &Tree::close)
      .def("closed", &Tree::closed)
      .def("failure", &Tree::failure)
      .def("wait_closed", &Tree::wait_closed, WithoutGil());

  py::class_<PinnedFlow>(module, "Flow")
      .def(py::init<const std::vector<PinnedFlow::Hop>&>())
      .def("pump", &PinnedFlow::pump)
      .def("digests", &PinnedFlow::digests);
}

}  // namespace commcheck
