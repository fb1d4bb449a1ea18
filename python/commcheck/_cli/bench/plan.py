"""Turns the workload into the list of cases to measure."""

import itertools
from dataclasses import dataclass

from commcheck._cli.bench.catalog import COLLECTIVES, DATATYPES
from commcheck._cli.bench.findings import USAGE, Abort
from commcheck._cli.bench.options import NCCL_TESTS, Workload
from commcheck._torch import gloo

MIB = 1 << 20

PLAIN = "plain"
CHECKED = "checked"
IN_PLACE = "in_place"

_MOST_CASES = 100_000


@dataclass(frozen=True)
class Case:
    collective: str
    dtype: str | None
    op: str | None
    root: int | None
    size_bytes: int
    """The larger of the send and receive buffers."""
    count: int
    """Elements in one rank's part."""

    @property
    def series(self) -> str:
        """What the cases of one curve share, such as `all_reduce (float, sum)`."""
        root = None if self.root is None else f"root {self.root}"
        details = ", ".join(filter(None, (self.dtype, self.op, root)))
        return f"{self.collective} ({details})" if details else self.collective


@dataclass(frozen=True)
class BenchPlan:
    cases: list[Case]
    skipped: list[str]
    """Why some of what was asked for cannot run."""
    pair_bytes: int
    """The size of a transfer between a pair; 0 without --pairs."""


def make_plan(workload: Workload, ranks: int, on_gpu: bool) -> BenchPlan:
    if workload.root is not None and workload.root >= ranks:
        raise Abort(USAGE, f"-r {workload.root}: the ranks are 0 to {ranks - 1}")
    if workload.pairs and ranks < 2:
        raise Abort(USAGE, "--pairs needs at least 2 ranks")
    sizes = _sizes(workload, on_gpu)
    roots = range(ranks) if workload.root is None else [workload.root]
    cases: list[Case] = []
    skipped: dict[str, None] = {}
    for name in workload.collectives:
        collective = COLLECTIVES[name]
        for dtype, op, root in itertools.product(
            workload.datatypes if collective.typed else [None],
            workload.ops if collective.reduces else [None],
            roots if collective.rooted else [None],
        ):
            if obstacle := _obstacle(name, dtype, op, ranks, on_gpu):
                skipped[obstacle] = None
                continue
            shapes = [_shape(name, dtype, size, ranks, workload.format) for size in sizes]
            if workload.format != NCCL_TESTS or name == "barrier":
                shapes = list(dict.fromkeys(shapes))
            cases += [Case(name, dtype, op, root, *shape) for shape in shapes]
            _limit(len(cases))
    if skipped and not cases:
        raise Abort(USAGE, "; ".join(skipped))
    return BenchPlan(cases, list(skipped), _pair_bytes(workload, on_gpu))


def variants(case: Case, workload: Workload) -> tuple[str, ...]:
    if workload.format == NCCL_TESTS:
        return PLAIN, IN_PLACE
    # NCCL truncates an average of integers, which a checked call refuses.
    truncates = case.op == "avg" and not DATATYPES[case.dtype or "float"].floating
    return (PLAIN, CHECKED) if COLLECTIVES[case.collective].checked and not truncates else (PLAIN,)


def _sizes(workload: Workload, on_gpu: bool) -> list[int]:
    like_nccl_tests = workload.format == NCCL_TESTS
    low, high = (32 * MIB, 32 * MIB) if like_nccl_tests else (8, (1024 if on_gpu else 16) * MIB)
    first, last = workload.minbytes, workload.maxbytes
    stepped = like_nccl_tests or workload.stepbytes or None not in (first, last)
    factor = workload.stepfactor or (1 if stepped else 8)
    if first is None:
        first = low if last is None else min(low, last)
    if last is None:
        last = max(high, first)
    if factor == 1:
        step = workload.stepbytes or MIB
        _limit((last - first) // step + 1)
        return list(range(first, last + 1, step))
    sizes = [first]
    while (following := max(1, sizes[-1] * factor)) <= last:
        sizes.append(following)
    if not workload.stepfactor and sizes[-1] != last:
        sizes.append(last)
    return sizes


def _limit(cases: int) -> None:
    if cases > _MOST_CASES:
        raise Abort(USAGE, f"that makes over {_MOST_CASES} cases; give -f, or a larger -i")


def _shape(name: str, dtype: str | None, size: int, ranks: int, form: str) -> tuple[int, int]:
    """The bytes that a requested size comes to, and the elements in one rank's part."""
    if name == "barrier":
        return 0, 0
    itemsize = DATATYPES[dtype].itemsize if dtype else 1
    parts = ranks if COLLECTIVES[name].split else 1
    count = size // itemsize // parts
    if form != NCCL_TESTS:
        count = max(count, min(size, 1))
    elif COLLECTIVES[name].split:
        count -= count % (16 // itemsize)  # nccl-tests keeps each part a multiple of 16 bytes
    return count * itemsize * parts, count


def _obstacle(name: str, dtype: str | None, op: str | None, ranks: int, on_gpu: bool) -> str | None:
    if name == "sendrecv" and ranks == 1:
        return "sendrecv needs at least 2 ranks"
    if dtype and op and not DATATYPES[dtype].exact_up_to:
        return f"{dtype} is not reduced, only moved"
    if dtype and op == "avg" and not on_gpu and not DATATYPES[dtype].floating:
        return "Gloo cannot average integers"
    if name == "reduce_scatter" and op != "sum" and not on_gpu and gloo.only_sums(f"{name}_tensor"):
        return "this torch's Gloo sums in reduce_scatter, whatever the operation"
    for feature in (op, dtype):
        if feature in ("avg", "bfloat16") and not on_gpu and not gloo.has(feature):
            return f"this torch's Gloo has no {feature}"
    return None


def _pair_bytes(workload: Workload, on_gpu: bool) -> int:
    if not workload.pairs:
        return 0
    if workload.maxbytes is None:
        return (64 if on_gpu else 4) * MIB
    # Below 1 MiB a transfer shows latency and noise, not a link's bandwidth.
    return min(max(workload.maxbytes // MIB, 1), 256) * MIB
