import os

import numpy as np
import pytest
import torch

import commcheck
import features
from commcheck import safe_all_gather, safe_broadcast, safe_gather
from settings import EVERYWHERE, Setting, on

DTYPES = [
    "bool",
    "uint8",
    "int8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "complex128",
    "float8_e4m3fn",
    "float8_e5m2",
]
# In the record, in one piece, over the ring's end, and in several messages.
COUNTS = [0, 1, 4096, 4097, 16384, 16385, 70_001, 5_000_003]


def noise(seed, shape, dtype=torch.uint8, device="cpu"):
    """Any bit patterns, NaNs included."""
    count = int(np.prod(shape)) * dtype.itemsize
    data = np.random.default_rng(seed).integers(0, 2 if dtype is torch.bool else 256, count, "u1")
    if not count:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(data).view(dtype).reshape(shape).to(device)


def assert_identical(got, want):
    assert (got.dtype, got.shape, got.device) == (want.dtype, want.shape, want.device)
    if want.numel():
        got, want = (t.detach().reshape(-1).contiguous().view(torch.uint8) for t in (got, want))
        assert torch.equal(got, want)


def run_all_three(rank, setting, root, shape, dtype=torch.uint8):
    want = [noise(seed, shape, dtype, setting.device) for seed in range(setting.size)]
    mine = want[rank].clone()
    gathered = safe_gather(mine, root)
    assert (gathered is None) == (rank != root)
    for results in filter(None, (gathered, safe_all_gather(mine))):
        for got, expected in zip(results, want, strict=True):
            assert_identical(got, expected)
        assert not mine.numel() or results[rank].data_ptr() != mine.data_ptr()
    assert_identical(mine, want[rank])
    assert safe_broadcast(mine, root) is mine
    assert_identical(mine, want[root])


@on(*EVERYWHERE)
def test_every_dtype(rank, setting):
    for turn, name in enumerate(features.dtypes(*DTYPES)):
        for shape in [(), (3, 5), (2, 0), (3, 6000)]:
            run_all_three(rank, setting, turn % setting.size, shape, getattr(torch, name))


@on(*EVERYWHERE, Setting("tree-of-hosts", 7, 5))
def test_every_size(rank, setting):
    for turn, count in enumerate(COUNTS):
        run_all_three(rank, setting, (turn + 1) % setting.size, (count,))


LAYOUTS = [
    lambda base, n: base[:n, :n],
    lambda base, n: base[:n, :n].T,
    lambda base, n: base[1::2, ::2],
    lambda base, n: base.view(-1)[3 : 3 + n * n].view(n, n),
]


@on(*EVERYWHERE)
def test_ranks_may_differ_in_layout_and_neighbours_stay_untouched(rank, setting):
    for n in (3, 150):
        values = torch.arange(n * n, device=setting.device).view(n, n)
        for turn in range(len(LAYOUTS)):
            base = torch.full((2 * n, 2 * n), -1, device=setting.device)
            view = LAYOUTS[(rank + turn) % len(LAYOUTS)](base, n)
            view.copy_(values * (rank == 1))
            safe_broadcast(view, 1)
            assert torch.equal(view, values)
            assert (base == -1).sum() == 3 * n * n
            assert all(torch.equal(got, values) for got in safe_all_gather(view))


@on(*EVERYWHERE)
def test_views_that_torch_evaluates_lazily(rank, setting):
    values = torch.tensor([1 + 2j, 3 - 4j], device=setting.device)
    lazy = (values.conj().resolve_conj() * (rank == 0)).conj()
    assert torch.equal(safe_broadcast(lazy), values)
    negated = (values * (rank == 0)).conj().imag
    assert safe_broadcast(negated).tolist() == [-2, 4]
    expanded = torch.full((1,), rank, device=setting.device).expand(3)
    assert [t.tolist() for t in safe_all_gather(expanded)] == [[r] * 3 for r in range(setting.size)]


@on(*EVERYWHERE)
def test_parameters_and_inference_tensors(rank, setting):
    parameter = torch.nn.Parameter(torch.full((40, 50), float(rank), device=setting.device).T)
    safe_broadcast(parameter, 1)
    assert parameter.is_leaf and parameter.requires_grad and (parameter == 1).all()
    assert not any(t.requires_grad for t in safe_all_gather(parameter))
    parameter.untyped_storage().resize_(0)  # as FSDP does; tensor.numpy() would forbid it
    with torch.inference_mode():
        frozen = torch.full((4, 2), rank, device=setting.device)[:, 0]
    assert safe_broadcast(frozen, 1).tolist() == [1] * 4


@on(*EVERYWHERE)
def test_ragged(rank, setting):
    for scale in (1, 3000):
        rows = [(r % 3) * scale for r in range(setting.size)]
        want = [noise(r, (n, 2), torch.float32, setting.device) for r, n in enumerate(rows)]
        gathered = safe_gather(want[rank], 1, ragged=True)
        assert (gathered is None) == (rank != 1)
        for results in filter(None, (gathered, safe_all_gather(want[rank], ragged=True))):
            for got, expected in zip(results, want, strict=True):
                assert_identical(got, expected)


@on(*EVERYWHERE)
def test_numpy_arrays(rank, setting):
    record = np.dtype([("a", "i2"), ("b", "f8")])
    for dtype in map(np.dtype, ["?", "u2", ">f4", "c16", "M8[s]", "S3", record]):
        for count in (6, 18_000):
            want = (np.arange(count * dtype.itemsize) % 2).astype("u1").view(dtype).reshape(2, -1)
            mine = want.copy() if rank == 0 else np.zeros_like(want, order="F")[::-1]
            mine.flags.writeable = rank != 0
            assert safe_broadcast(mine) is mine
            for got in [mine, *safe_all_gather(mine)]:
                assert got.dtype == dtype and got.tobytes() == want.tobytes()
    assert safe_broadcast(np.array(rank + 5), 1) == 6
    either = torch.ones(3) if rank == 0 else np.zeros(3, np.float32)
    assert safe_broadcast(either).tolist() == [1, 1, 1]


@pytest.mark.ranks(2)
def test_a_view_of_some_fields_neither_sends_nor_overwrites_the_others(rank):
    for count in (0, 3, 3000):
        records = np.full(count, rank + 1, [("a", "i4"), ("b", "i4"), ("c", "f8")])
        view = records[["a", "c"]]
        assert [part.tolist() for part in safe_all_gather(view)] == [
            [(r, r)] * count for r in (1, 2)
        ]
        safe_broadcast(view)
        assert records.tolist() == [(1, rank + 1, 1)] * count
        commcheck.assert_same(commcheck.checksum(view))


@pytest.mark.ranks(2, timeout=170)
def test_over_two_gibibytes_on_each_route(rank):
    size = 2**31 + 12345
    marks = np.array([0, 2**31 - 1, 2**31, size - 1])
    data = np.zeros(size, np.uint8)
    routes = [{}, {"COMMCHECK_HOST_ID": str(rank)}, {"COMMCHECK_LINKS": "0"}]
    for turn, route in enumerate(routes, start=1):
        os.environ.update(route)
        group = torch.distributed.new_group()
        if rank == 0:
            data[marks] = marks % 100 + turn
        safe_broadcast(data, group=group)
        assert data[marks].tolist() == (marks % 100 + turn).tolist()
