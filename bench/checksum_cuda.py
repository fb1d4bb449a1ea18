"""CRC32C on the GPU against a read-only kernel, a copy to the host, and nvCOMP where installed
(pip: nvidia-libnvcomp-cu12 or -cu13). Needs nvcc. Run: python bench/checksum_cuda.py"""

import ctypes
import statistics
import subprocess
import tempfile
import timeit
from ctypes import c_bool, c_char, c_int32, c_size_t, c_uint32, c_void_p
from functools import partial
from importlib import import_module
from pathlib import Path

import torch

from commcheck import checksum
from commcheck._buffers.cuda import cuda_buffer, launch_digests
from commcheck._buffers.host_buffer import host_digests

SIZES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20, "256 MiB": 256 << 20}
CHUNK = 1 << 20
ROUNDS, CALLS = 9, 10


class NvcompOptions(ctypes.Structure):
    """nvcompBatchedCRC32Opts_t, flattened."""

    _fields_ = (
        ("poly", c_uint32),
        ("init", c_uint32),
        ("ref_in", c_bool),
        ("ref_out", c_bool),
        ("xorout", c_uint32),
        ("spec_reserved", c_char * 16),
        ("kernel_conf", c_int32 * 8),
        ("reserved", c_char * 64),
    )


def pointer(tensor):
    return c_void_p(tensor.data_ptr())


def current_stream():
    return c_void_p(torch.cuda.current_stream().cuda_stream)


def call(function, *args):
    if status := function(*args):
        raise SystemExit(f"{function.__name__} failed with status {status}")


def compile_reader(arch):
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("checksum_read.cu"), f"{folder}/read.so"
        flags = [f"-arch={arch}", "-shared", "-Xcompiler=-fPIC", "-Xlinker=--exclude-libs,ALL"]
        subprocess.run(["nvcc", *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library).read_only


def load_nvcomp():
    try:
        from nvidia import libnvcomp
    except ImportError:
        print("nvCOMP is not installed")
        return None
    return ctypes.CDLL(str(next(Path(libnvcomp.__file__).parent.glob("lib*/libnvcomp.so*"))))


def nvcomp_digests(nvcomp, data, expected):
    """A function that queues the same per-chunk digests, in nvCOMP's best configuration."""
    chunks = data.split(CHUNK)
    addresses = torch.tensor([chunk.data_ptr() for chunk in chunks], device="cuda")
    sizes = torch.tensor([len(chunk) for chunk in chunks], device="cuda")
    digests = torch.empty(len(chunks), dtype=torch.uint32, device="cuda")
    options = NvcompOptions(0x1EDC6F41, 0xFFFFFFFF, True, True, 0xFFFFFFFF)

    def batch():
        return pointer(addresses), pointer(sizes), c_size_t(len(chunks)), pointer(digests)

    class Spec(ctypes.Structure):
        _fields_ = NvcompOptions._fields_[:5]

    spec = Spec.from_buffer(options)
    call(nvcomp.nvcompBatchedCRC32SearchConf, *batch(), spec, options.kernel_conf, current_stream())

    def launch():
        call(nvcomp.nvcompBatchedCRC32Async, *batch(), options, 0, None, current_stream())

    launch()
    if digests.cpu().tolist() != expected:
        raise SystemExit("nvCOMP disagrees on the checksum")
    return launch


def gpu_seconds(launch):
    """Time on the device. The launches queue up behind a pause, so Python's time is left out."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(5_000_000)
    start.record()
    _pending = [launch() for _ in range(CALLS)]
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3 / CALLS


def wall_seconds(work):
    return statistics.median(timeit.repeat(work, number=1, repeat=CALLS))


def report(title, size, measure, contenders):
    """The first contender is the yardstick."""
    rounds = [[measure(work) for work in contenders.values()] for _ in range(ROUNDS)]
    seconds = [statistics.median(times) for times in zip(*rounds, strict=True)]
    print(f"{title:<26}{'us':>10}{'GB/s':>10}  of read-only")
    for name, value in zip(contenders, seconds, strict=True):
        print(
            f"  {name:<24}{value * 1e6:10.1f}{size / value / 1e9:10.1f}{seconds[0] / value:10.0%}"
        )


def compare(label, size, read_only, nvcomp):
    data = torch.randint(256, (size,), dtype=torch.uint8, device="cuda")
    sink = torch.zeros(1, dtype=torch.int32, device="cuda")
    host = torch.empty(size, dtype=torch.uint8, pin_memory=True).copy_(data)
    view = cuda_buffer(data)
    expected = host_digests([host.numpy()], CHUNK)
    if launch_digests([view], CHUNK).wait() != [expected]:
        raise SystemExit("the GPU and the CPU disagree on the checksum")

    read_args = pointer(data), c_size_t(size), pointer(sink), current_stream()
    contenders = {
        "read-only kernel": partial(call, read_only, *read_args),
        "commcheck": partial(launch_digests, [view], CHUNK),
        "commcheck, misaligned": partial(launch_digests, [view.part(1, size)], CHUNK),
        "copy to the host": partial(host.copy_, data, non_blocking=True),
    }
    if nvcomp:
        contenders["nvCOMP"] = nvcomp_digests(nvcomp, data, expected)
    report(f"{label}, on the device", size, gpu_seconds, contenders)

    read, stream = contenders["read-only kernel"], torch.cuda.current_stream()
    with_wait = {
        "read-only kernel": lambda: (read(), stream.synchronize()),
        "commcheck.checksum": partial(checksum, data),
    }
    report(f"{label}, from Python", size, wall_seconds, with_wait)


def main():
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    import_module("commcheck._native_cuda")  # Never time the host path by mistake.
    print(torch.cuda.get_device_name())
    read_only = compile_reader("sm_{}{}".format(*torch.cuda.get_device_capability()))
    nvcomp = load_nvcomp()
    for label, size in SIZES.items():
        compare(label, size, read_only, nvcomp)


if __name__ == "__main__":
    main()
