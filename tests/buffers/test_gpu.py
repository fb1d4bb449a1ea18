"""The kernel and the host path on a real GPU, against the CPU's checksum."""

import sys

import numpy as np
import pytest
import torch

from buffers.cases import DATA, kernel_launches, run
from buffers.torch_layouts import LAYOUTS, values_as_bytes
from commcheck._base.deadline import Deadline
from commcheck._buffers.cuda import GpuStuckError, checksum, cuda_buffer, launch_digests, self_test
from commcheck._buffers.host_buffer import host_digests
from commcheck._native import crc32c

pytestmark = pytest.mark.gpu

CHUNK = 1 << 16
VALUES = np.frombuffer(DATA, np.uint8)


@pytest.fixture(params=["kernel", "host"], autouse=True)
def path(request, monkeypatch):
    if request.param == "host":
        monkeypatch.setattr(self_test, "_trusted", {0: None})
        return
    monkeypatch.setattr(self_test, "_trusted", {})
    checksum(torch.ones(1, device="cuda:0"))
    assert self_test._trusted[0], f"no kernel: {self_test._warned}"


@pytest.fixture
def data():
    return torch.frombuffer(bytearray(DATA), dtype=torch.uint8).to("cuda:0")


def keep_busy():
    torch.cuda._sleep(1_000_000_000)  # Clock cycles: about half a second.


def test_every_length_and_alignment(data):
    whole = cuda_buffer(data)
    launches = kernel_launches()
    pending = [
        launch_digests([whole.part(at, at + size) for at, size in ranges], chunk_size)
        for chunk_size, ranges in launches
    ]
    for handle, (chunk_size, ranges) in zip(pending, launches, strict=True):
        assert handle.wait() == [
            host_digests([VALUES[at : at + n]], chunk_size) for at, n in ranges
        ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_torch_layouts(layout):
    tensor = LAYOUTS[layout]("cuda:0")
    assert checksum(tensor) == crc32c.extend(values_as_bytes(tensor))


def test_more_than_4_gib(data):
    repeats = (1 << 32) // len(DATA) + 2
    expected = crc32c.extend(DATA[3:])
    for _ in range(repeats - 1):
        expected = crc32c.extend(DATA, expected)
    assert checksum(data.repeat(repeats)[3:]) == expected


def test_concurrent_streams_give_the_same_answer_every_time(data):
    large = data.repeat(8)
    torch.cuda.synchronize()
    pending = []
    for _ in range(50):
        with torch.cuda.stream(torch.cuda.Stream()):
            pending.append(launch_digests([cuda_buffer(large)], 4 * CHUNK))
    expected = [host_digests([VALUES] * 8, 4 * CHUNK)]
    assert all(handle.wait() == expected for handle in pending)


def test_checksum_follows_the_work_on_the_current_stream(data):
    target = torch.zeros_like(data)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        target.copy_(data)
        assert checksum(target) == crc32c.extend(DATA)


def test_a_busy_gpu_is_blamed_at_the_deadline(data):
    checksum(data)  # The first allocation of pinned memory may wait for the device.
    keep_busy()
    with pytest.raises(GpuStuckError, match="GPU 0"):
        checksum(data, deadline=Deadline(0))
    assert checksum(data) == crc32c.extend(DATA)


def test_graph_capture_is_refused_and_survives(data):
    graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda:0")
    with torch.cuda.graph(graph):
        counter += 1
        with pytest.raises(RuntimeError, match="graph capture"):
            checksum(data)
    graph.replay()
    assert counter.item() == 1


def test_cupy_on_its_current_stream():
    cupy = pytest.importorskip("cupy")
    values = np.frombuffer(DATA, np.int32).reshape(64, -1)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        array = cupy.asarray(values)
        assert cuda_buffer(array).stream_handle == stream.ptr
        for index in (..., np.s_[:, 3], np.s_[::-2], np.s_[:0], np.s_[1, 2, ...]):
            assert checksum(array[index]) == crc32c.extend(values[index].tobytes())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_an_array_on_gpu_1_creates_no_context_on_gpu_0(request):
    host = request.node.callspec.params["path"] == "host"
    program = f"""
import sys, torch
from commcheck._buffers.cuda import checksum
if {host}:
    sys.modules["commcheck._native_cuda"] = None
print(checksum(torch.ones(9, dtype=torch.uint8, device="cuda:1")))
print(torch._C._cuda_hasPrimaryContext(0))
"""
    assert run(sys.executable, "-c", program).split() == [str(crc32c.extend(b"\1" * 9)), "False"]
