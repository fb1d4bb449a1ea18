"""CUDA buffers from top to bottom, with CuPy, the runtime and the GPU emulated on the CPU."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from buffers.cases import DATA, oracle, oracle_digests
from commcheck._base.deadline import Deadline
from commcheck._buffers.cuda import (
    GpuStuckError,
    checksum,
    cuda_buffer,
    digests,
    launch_digests,
    self_test,
)

CHUNK = 1 << 16
VALUES = np.frombuffer(DATA, np.uint8)


@pytest.fixture(params=["kernel", "host"])
def cupy(request, emulator):
    """CuPy, with the choice between the kernel and the host path already made."""
    kernel = emulator.module.Launch if request.param == "kernel" else None
    self_test._trusted.update({0: kernel, 1: kernel})
    return emulator.cupy


def test_checksum_is_of_the_values_in_row_major_order(cupy, monkeypatch):
    monkeypatch.setattr(digests, "_HOST_PIECE", CHUNK)
    values = VALUES[:240_000].view(np.float32).reshape(300, 200)
    array = cupy.asarray(values)
    for index in (..., np.s_[1:], np.s_[:, 3], np.s_[::-2, ::3], np.s_[:0], np.s_[1, 2, ...]):
        assert checksum(array[index]) == oracle(values[index].tobytes()), index


def test_digests_of_several_buffers(cupy):
    whole = cuda_buffer(cupy.asarray(VALUES))
    spans = [(1, 200_000), (7, 7), (0, CHUNK), (len(DATA) - 5, len(DATA) + 99)]
    pending = launch_digests([whole.part(*span) for span in spans], CHUNK)
    assert not pending.done()
    assert pending.wait() == [oracle_digests(DATA[start:stop], CHUNK) for start, stop in spans]
    assert pending.done()
    assert launch_digests([whole.part(0, 0)], CHUNK).wait() == [[]]


def test_bytes_are_read_at_their_place_in_the_current_stream(cupy):
    array, first, second = cupy.asarray(np.zeros(999, np.uint8)), VALUES[:999], VALUES[1:1000]
    stream = cupy.cuda.Stream()
    stream.use()
    cupy.queue_copy(array, first)
    pending = launch_digests([cuda_buffer(array)], CHUNK)
    cupy.queue_copy(array, second)
    assert checksum(array) == oracle(second)
    assert pending.wait() == [[oracle(first)]]
    assert cupy.cuda.get_current_stream() is stream


def test_a_view_keeps_its_device_and_stream_on_another_thread(cupy, emulator):
    with cupy.cuda.Device(1):
        array = cupy.asarray(np.zeros(999, np.uint8))
        with cupy.cuda.Stream():
            cupy.queue_copy(array, VALUES)
            view = cuda_buffer(array)

    def on_a_fresh_thread():
        return launch_digests([view], CHUNK).wait(), emulator.runtime.emulator_context()

    emulator["devices_used"] = 0
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(on_a_fresh_thread).result() == ([[oracle(DATA[:999])]], 0)
    assert emulator["devices_used"] == 1 << 1


def test_write_back_fills_a_strided_array_and_spares_its_neighbours(cupy):
    array = cupy.asarray(np.zeros((3, 2), np.uint16))
    view = cuda_buffer(array[:, 1])
    view.part(2, 6).flat().values[:] = 1
    view.write_back()
    assert array.tolist() == [[0, 0], [0, 257], [0, 257]]


def test_a_hung_stream_is_blamed_on_the_gpu_and_harms_no_other(cupy, emulator):
    array = cupy.asarray(VALUES[:999])
    with cupy.cuda.Stream() as stream:
        emulator["hung_stream"] = stream.ptr
        with pytest.raises(GpuStuckError, match=r"GPU 0 .* stuck, not Python"):
            checksum(array, deadline=Deadline(0.02))
    other = launch_digests([cuda_buffer(array[:5])], CHUNK)
    assert other.wait() == [[oracle(DATA[:5])]]

    emulator["hung_stream"] = -1
    with stream:  # The abandoned work runs now, and must not write into `other`.
        assert checksum(array) == oracle(DATA[:999])
    assert other.wait() == [[oracle(DATA[:5])]]


def test_ctrl_c_ends_the_wait(cupy, emulator):
    pending = launch_digests([cuda_buffer(cupy.asarray(VALUES[:9]))], CHUNK)
    emulator["hung_stream"] = 0
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.02, signal.raise_signal, [signal.SIGINT]).start()
            pending.wait()
    finally:
        signal.signal(signal.SIGINT, previous)
    emulator["hung_stream"] = -1
    assert pending.wait() == [[oracle(DATA[:9])]]


def test_graph_capture_is_refused(cupy, emulator):
    array = cupy.asarray(VALUES[:9])
    with cupy.cuda.Stream() as stream:
        view = cuda_buffer(array)
        emulator["capturing_stream"] = stream.ptr
        with pytest.raises(RuntimeError, match="graph capture"):
            checksum(array)
        with pytest.raises(RuntimeError, match="graph capture"):
            launch_digests([view], CHUNK)


def test_bad_arguments_are_refused(cupy):
    array = cupy.asarray(VALUES[:9])
    view = cuda_buffer(array)
    for chunk_size in (0, -CHUNK, CHUNK // 2, 3 * CHUNK):
        with pytest.raises(ValueError, match="power of two"):
            launch_digests([view], chunk_size)
    with cupy.cuda.Stream(), pytest.raises(ValueError, match="same device and stream"):
        launch_digests([view, cuda_buffer(array)], CHUNK)
    with pytest.raises(TypeError, match="not bytes"):
        checksum(DATA)


def test_self_test_passes_once_and_leaves_gpu_0_alone(emulator, caplog):
    emulator.cupy.cuda.Device(1).use()
    array = emulator.cupy.asarray(VALUES[:999])
    emulator["devices_used"] = 0
    assert checksum(array) == oracle(DATA[:999])
    assert not caplog.messages
    launches, allocations = emulator["launches"], emulator["allocations"]
    for _ in range(100):
        launch_digests([cuda_buffer(array)] * 3, CHUNK).wait()
    assert (emulator["launches"], emulator["allocations"]) == (launches + 100, allocations)
    assert emulator["devices_used"] == 1 << 1


@pytest.mark.parametrize(
    ("fault", "value", "reason"),
    [("skip_kernels", 1, "differ from the CPU's"), ("launch_error", 209, "CUDA error")],
)
def test_a_faulty_kernel_gives_one_warning_and_right_answers(
    emulator, caplog, fault, value, reason
):
    emulator[fault] = value
    array = emulator.cupy.asarray(VALUES)
    assert [checksum(array), checksum(array)] == [oracle(DATA)] * 2
    (warning,) = caplog.messages
    assert "self-test on GPU 0" in warning and reason in warning


def test_a_missing_module_gives_one_warning_for_all_devices(emulator, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "commcheck._native_cuda", None)
    for device in (0, 1, 0):
        with emulator.cupy.cuda.Device(device):
            assert checksum(emulator.cupy.asarray(VALUES)) == oracle(DATA)
    (warning,) = caplog.messages
    assert "COMMCHECK_CUDA=ON" in warning


def test_the_deadline_holds_while_the_self_test_is_blocked(emulator, monkeypatch):
    array, upload, released = (
        emulator.cupy.asarray(VALUES),
        emulator.cupy.asarray,
        threading.Event(),
    )
    monkeypatch.setattr(self_test, "_LAUNCHES", self_test._LAUNCHES[:1])
    monkeypatch.setattr(emulator.cupy, "asarray", lambda data: released.wait() and upload(data))
    with pytest.raises(GpuStuckError):
        checksum(array, deadline=Deadline(0.02))
    released.set()
    assert checksum(array) == oracle(DATA)
    assert self_test._trusted[0] is emulator.module.Launch
