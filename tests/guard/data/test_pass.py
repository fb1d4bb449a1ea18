"""The pass over values, on each instruction set and as the CUDA kernel's source on the CPU."""

import random

import numpy as np
import pytest
import torch

from commcheck._buffers.cuda import views
from commcheck._guard.data import self_test
from commcheck._guard.data.readings import FLOATS, WORDS
from commcheck._guard.data.self_test import SUMMARY, are_alike
from commcheck._native import sums

DTYPES = [*FLOATS, torch.uint8, torch.int16, torch.int32, torch.int64]


def signs(seed, count):
    """SplitMix64, from its definition."""
    z = np.uint64(seed) + np.arange(-(-count // 64), dtype=np.uint64) * np.uint64(
        0x9E3779B97F4A7C15
    )
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    return 1 - 2 * np.unpackbits(z.view(np.uint8), bitorder="little")[:count].astype(np.int64)


def cases(dtype, counts):
    draw, generator = random.Random(str(dtype)), torch.Generator().manual_seed(0)
    for count in counts:
        values = torch.randn(count + 1, generator=generator) * draw.choice([1e-6, 100])
        values = values.to(dtype)[1:]
        cuts = sorted([0, count, draw.randrange(count), draw.randrange(count)])
        spans = [(values[a:].data_ptr(), a, b - a) for a, b in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
        yield values, (FLOATS.get(dtype, WORDS[dtype.itemsize]), count, draw.getrandbits(64)), spans


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_vector_width_gives_the_defined_sums(dtype):
    for values, scheme, spans in cases(dtype, [1, 63, 64, 4097, 300_001]):
        found = sums.summarize(scheme, [(values.data_ptr(), 0, len(values))])
        assert all(are_alike(sums.summarize(scheme, spans, lanes), found) for lanes in (4, 8, 16))
        starts = np.arange(0, len(values), sums.chunk_size(len(values)))
        table, s = np.frombuffer(found, SUMMARY), signs(scheme[2], len(values))
        if dtype.is_floating_point:
            x = values.double().numpy()
            assert np.allclose(table["f0"], np.add.reduceat(s * x, starts), rtol=1e-9, atol=0)
            assert np.allclose(table["f1"], np.add.reduceat(x * x, starts), rtol=1e-12, atol=0)
        else:
            expected = np.add.reduceat(s * values.long().numpy(), starts).astype(
                values.numpy().dtype
            )
            assert (table["f2"].astype(expected.dtype) == expected).all()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_first_value_that_is_not_finite(dtype):
    values = torch.full((9000,), torch.finfo(dtype).max, dtype=dtype)

    def found():
        return sums.nonfinite(
            sums.summarize((FLOATS[dtype], 9000, 0), [(values.data_ptr(), 0, 9000)])
        )

    assert found() is None
    values[8999] = -torch.inf
    assert found() == (8999, False)
    values[[4200, 4300]] = torch.nan
    assert found() == (4200, True)


@pytest.mark.parametrize("size", WORDS)
def test_the_checksum_changes_with_each_bit(size):
    data, checksums = np.zeros(3 * size, np.uint8), set()
    for bit in range(-1, 8 * size):
        data[size : 2 * size] = list((1 << bit + 1 >> 1).to_bytes(size, "little"))
        found = sums.summarize((WORDS[size], 3, 0), [(data.ctypes.data, 0, 3)])
        checksums.add(int(np.frombuffer(found, SUMMARY)["f4"][0]))
    assert len(checksums) == 8 * size + 1


def test_a_span_outside_the_call_is_refused():
    with pytest.raises(ValueError, match="outside the call"):
        sums.summarize((2, 10, 0), [(1, 5, 6)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_kernel_s_source_agrees_with_the_cpu(emulator, dtype):
    for _values, scheme, spans in cases(dtype, [1, 255, 4097, 500_001]):
        launch = emulator.module.SummaryLaunch(0, 7, scheme, spans)
        assert not launch.done()
        assert launch.done()
        assert are_alike(launch.summaries(), sums.summarize(scheme, spans))


def test_the_kernel_is_read_only_when_done_and_stays_out_of_graphs(emulator):
    _values, scheme, spans = next(cases(torch.float32, [10]))
    emulator["hung_stream"] = 8
    launch = emulator.module.SummaryLaunch(0, 8, scheme, spans)
    assert not any(launch.done() for _ in range(3))
    with pytest.raises(RuntimeError, match="not ready"):
        launch.summaries()
    emulator["hung_stream"], emulator["capturing_stream"] = -1, 8
    assert launch.done()
    with pytest.raises(RuntimeError, match="graph capture"):
        emulator.module.SummaryLaunch(0, 8, scheme, spans)


def test_the_self_test_passes_the_kernel(emulator):
    self_test._compare_with_host(emulator.module.SummaryLaunch, views._library("cupy"), 0)


def test_a_kernel_that_fails_the_self_test_is_not_used(emulator, caplog):
    emulator["skip_kernels"] = 1
    assert self_test._tested_kernel(views._library("cupy"), 0) is None
    assert "does not check the values on GPU 0" in caplog.text
    assert "its sums differ from the CPU's" in caplog.text
