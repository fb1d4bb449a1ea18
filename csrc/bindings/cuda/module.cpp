#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>

#include "bindings/summaries.h"
#include "crc32c/cuda/launch.h"
#include "sums/cuda/launch.h"

namespace py = pybind11;
using commcheck::crc32c::cuda::Launch;
using commcheck::sums::cuda::SummaryLaunch;

PYBIND11_MODULE(_native_cuda, module) {
  // A launch blocks while the stream's queue is full, so it lets go of the GIL.
  const auto start = [](int device, uintptr_t stream, Launch::Buffers buffers,
                        uint64_t chunk_size) {
    py::gil_scoped_release release;
    return std::make_unique<Launch>(device, stream, std::move(buffers), chunk_size);
  };
  py::class_<Launch>(module, "Launch", py::module_local())
      .def(py::init(start), py::arg("device"), py::arg("stream"), py::arg("buffers"),
           py::arg("chunk_size"))
      .def("done", &Launch::done)
      .def("digests", &Launch::digests);

  const auto summarize = [](int device, uintptr_t stream, const commcheck::Triple& fields,
                            const std::vector<commcheck::Triple>& triples) {
    const auto scheme = commcheck::scheme_of(fields);
    const auto spans = commcheck::spans_of(scheme, triples);
    py::gil_scoped_release release;
    return std::make_unique<SummaryLaunch>(device, stream, scheme, spans);
  };
  py::class_<SummaryLaunch>(module, "SummaryLaunch", py::module_local())
      .def(py::init(summarize))
      .def("done", &SummaryLaunch::done)
      .def("summaries", [](SummaryLaunch& self) { return commcheck::bytes_of(self.summaries()); });
}
