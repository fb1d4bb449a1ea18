"""The command line."""

import argparse
import os
from dataclasses import dataclass, fields
from pathlib import Path

from commcheck._base import VERSION, parse_size
from commcheck._cli.bench import arguments
from commcheck._cli.bench.arguments import file, integer, names
from commcheck._cli.bench.catalog import (
    COLLECTIVES,
    DATATYPE_ALIASES,
    DATATYPES,
    DEFAULT_COLLECTIVES,
    OPS,
)
from commcheck._cli.command_line import explained, keyword, without_line_ends

NCCL_TESTS = "nccl-tests"

_DEFAULT_TIMEOUT = 120.0
_MOST_LOCAL_RANKS = 256
_FIXED_FLAGS = (
    ("-m", "--agg_iters", 1, "each call is timed and verified by itself"),
    ("-G", "--cudagraph", 0, "calls are not captured in CUDA graphs"),
    ("-C", "--report_cputime", 0, "the time reported is the call's latency"),
    ("-R", "--local_register", 0, "buffers are ordinary torch tensors"),
    ("-D", "--device_implementation", 0, "calls go through torch.distributed"),
    ("-S", "--report_timestamps", 0, "rows carry no timestamp"),
    ("-M", "--memory", 0, "memory use is not reported"),
    ("-u", "--unalign", 0, "buffers are aligned"),
    ("-y", "--stream_null", 0, "torch chooses the stream"),
    ("-I", "--per_iter_timing", 0, "the default format and -J hold p99 and worst latency"),
    ("-K", "--per_iter_skip", 0, "use -w"),
)
_UNSUPPORTED_VARIABLES = {
    "NCCL_TESTS_SPLIT": "all ranks form one group",
    "NCCL_TESTS_SPLIT_MASK": "all ranks form one group",
    "NCCL_TESTS_MIN_BW": "use --min-busbw",
}


@dataclass(frozen=True)
class Workload:
    """What to run. It must be the same on every rank."""

    collectives: tuple[str, ...]
    datatypes: tuple[str, ...]
    ops: tuple[str, ...]
    root: int | None
    minbytes: int | None
    maxbytes: int | None
    stepbytes: int | None
    stepfactor: int | None
    iters: int | None
    warmup_iters: int
    check: bool
    blocking: int
    run_cycles: int
    duration: float | None
    pairs: bool
    format: str
    backend: str
    cta_policy: int | None


@dataclass(frozen=True)
class BenchOptions:
    workload: Workload
    nproc: int | None
    ranks_per_process: int | None
    first_gpu: int | None
    """Of this process's ranks, in place of the local rank's."""
    timeout: float
    average: int
    output_file: Path | None
    html: Path | None
    baseline: Path | None
    tolerance: float
    min_busbw: float | None
    slow_below: float


def parse_options(argv: list[str]) -> BenchOptions:
    parser = _parser()
    given = parser.parse_args(without_line_ends(argv))
    like_nccl_tests = given.format == NCCL_TESTS
    if given.collectives is None:
        given.collectives = (
            ["all_reduce"] if like_nccl_tests or given.pairs else DEFAULT_COLLECTIVES
        )
    else:
        given.collectives = [name for group in given.collectives for name in group]
    for key in ("collectives", "datatypes", "ops"):
        setattr(given, key, tuple(dict.fromkeys(getattr(given, key))))
    if like_nccl_tests and given.iters is None:
        given.iters = 20
    if problem := _contradiction(given):
        parser.error(problem)
    try:
        given.first_gpu = _first_gpu()
    except argparse.ArgumentTypeError as error:
        parser.error(f"NCCL_TESTS_DEVICE: {error}")
    if given.run_cycles is None:
        given.run_cycles = 1 if given.duration is None else 0
    given.check = given.check > 0
    given.timeout = given.timeout or _DEFAULT_TIMEOUT  # nccl-tests spells "not set" as 0
    given.ranks_per_process = given.ngpus and given.ngpus * given.nthreads
    if given.ngpus is None and given.nthreads > 1:
        given.ranks_per_process = given.nthreads
    given.workload = Workload(**{f.name: getattr(given, f.name) for f in fields(Workload)})
    return BenchOptions(**{f.name: getattr(given, f.name) for f in fields(BenchOptions)})


def _first_gpu() -> int | None:
    text = os.environ.get("NCCL_TESTS_DEVICE", "").strip()
    return None if text in ("", "-1") else integer(0, _MOST_LOCAL_RANKS - 1)(text)


def _contradiction(given: argparse.Namespace) -> str | None:
    if None not in (given.minbytes, given.maxbytes) and given.minbytes > given.maxbytes:
        return f"-b ({given.minbytes} bytes) is larger than -e ({given.maxbytes} bytes)"
    if given.stepbytes == 0:
        return "-i must be at least 1 byte"
    if given.duration == 0:
        return "--duration must be longer than 0 s"
    if given.duration is not None and given.run_cycles is not None:
        return "give --duration or -N, not both"
    if 0 < given.timeout < 1:
        return "-T must be at least 1 s"
    if given.nproc and (given.ngpus or 1) * given.nthreads not in (1, given.nproc):
        return "--nproc and -g both set the number of local ranks; give one"
    if (given.ngpus or 1) * given.nthreads > _MOST_LOCAL_RANKS:
        return f"-g times -t must be at most {_MOST_LOCAL_RANKS}"
    if not (given.datatypes and given.ops and (given.collectives or given.pairs)):
        return "`none` leaves nothing to measure"
    if given.min_busbw is not None and set(given.collectives) == {"barrier"} and not given.pairs:
        return "--min-busbw needs a collective that moves data"
    for variable, reason in _UNSUPPORTED_VARIABLES.items():
        if os.environ.get(variable):
            return f"{variable} is set but not supported: {reason}"
    return None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="commcheck-bench",
        usage="%(prog)s [options]",
        description="Measure and verify a cluster's collectives, and find the host to drain. "
        "Run it under torchrun, srun or mpirun, or alone. The short flags are nccl-tests'.",
        epilog="Exit status: 0 healthy; 1 wrong data, a missing rank or a failed gate; 2 usage; "
        "130 interrupted.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=VERSION)
    _add_launch(parser)
    _add_work(parser)
    _add_report(parser)
    for short, long, value, reason in _FIXED_FLAGS:
        parser.add_argument(short, long, type=arguments.only(value, reason), help=argparse.SUPPRESS)
    # Ranks are processes, so they always start in parallel.
    parser.add_argument("-p", "--parallel_init", type=integer(0, 1), help=argparse.SUPPRESS)
    # It tunes only the kernels that -D selects.
    parser.add_argument("-V", "--device_cta_count", type=integer(1, 128), help=argparse.SUPPRESS)
    return parser


# fmt: off
def _add_launch(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("launch").add_argument
    local_ranks = integer(1, _MOST_LOCAL_RANKS)
    add("--nproc", type=local_ranks, metavar="N",
        help="ranks to start when there is no launcher (default: one a GPU, or 2)")
    add("-g", "--ngpus", type=local_ranks, metavar="N",
        help="GPUs, and so ranks, for each process that the launcher starts")
    add("-t", "--nthreads", type=local_ranks, default=1, metavar="N", help="multiplies -g")
    add("--backend", type=keyword, choices=("auto", "nccl", "gloo"), default="auto",
        help="auto is NCCL where there are GPUs; Gloo runs on the CPU")
    add("-T", "--timeout", type=arguments.duration, default=_DEFAULT_TIMEOUT, metavar="TIME",
        help="longest wait for a rank or a call (default: 120s)")


def _add_work(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to measure").add_argument
    size = explained(parse_size)
    add("--collective", dest="collectives", type=names(COLLECTIVES), nargs="+", action="extend",
        metavar="NAME", help=f"any of {', '.join(COLLECTIVES)}; or all, or none (default: the "
        "first nine; all_reduce with --pairs or --format nccl-tests)")
    add("-b", "--minbytes", type=size, metavar="SIZE", help="smallest size (default: 8)")
    add("-e", "--maxbytes", type=size, metavar="SIZE",
        help="largest size (default: 16M; 1G on GPUs)")
    add("-f", "--stepfactor", type=integer(1), metavar="N",
        help="factor between sizes (default: 8, unless both -b and -e are given)")
    add("-i", "--stepbytes", type=size, metavar="SIZE",
        help="step between sizes when there is no factor (default: 1M)")
    add("-d", "--datatype", dest="datatypes", type=names(DATATYPES, DATATYPE_ALIASES),
        default=["float"], metavar="TYPE", help=f"{', '.join(DATATYPES)} or all (default: float)")
    add("-o", "--op", dest="ops", type=names(OPS), default=["sum"], metavar="OP",
        help=f"{', '.join(OPS)} or all (default: sum)")
    add("-r", "--root", type=arguments.root, default=0, metavar="RANK",
        help="a rank, or all (default: 0)")
    add("-n", "--iters", type=integer(1), metavar="N",
        help="timed calls a size (default: as many as fit in 0.1 s, from 5 to 200)")
    add("-w", "--warmup_iters", type=integer(0), default=2, metavar="N",
        help="calls before the timed ones (default: 2)")
    add("-c", "--check", type=integer(0), default=1, metavar="N",
        help="0 turns verification off; otherwise every call is verified")
    add("-z", "--blocking", type=integer(0, 3), default=0, metavar="N",
        help="2 waits for the GPU after each call; 1 and 3 add a barrier")
    add("-x", "--cta_policy", type=integer(0, 2), metavar="N",
        help="NCCL_CTA_POLICY, unless that is set: 0 default, 1 efficiency, 2 zero")
    add("-N", "--run_cycles", type=integer(0), metavar="N",
        help="times to run everything; 0 is until interrupted (default: 1)")
    add("--duration", type=arguments.duration, metavar="TIME",
        help="repeat for this long, such as 10m, to catch rare corruption")
    add("--pairs", action="store_true",
        help="also test every pair of hosts (of ranks, on one host) and name the bad host or link")


def _add_report(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("report and gates").add_argument
    add("--format", type=keyword, choices=("table", NCCL_TESTS), default="table",
        help="nccl-tests prints its columns, and takes its defaults for -b, -e and -n")
    add("-a", "--average", type=integer(0, 3), default=1, metavar="N",
        help="whose time --format nccl-tests prints: 0 rank 0, 1 mean (default), 2 least, 3 most")
    add("-J", "--output_file", "--json", type=file, metavar="FILE", help="write results as JSON")
    add("--html", type=file, metavar="FILE", help="write a self-contained page (needs matplotlib)")
    add("--min-busbw", type=arguments.bandwidth, metavar="GB/S",
        help="fail if a collective's peak bus bandwidth, or a pair's, is lower")
    add("--baseline", type=file, metavar="FILE", help="fail if slower than this earlier -J file")
    add("--tolerance", type=arguments.fraction, default=0.25, metavar="SHARE",
        help="share of the baseline's speed that may be lost (default: 25%%)")
    add("--slow-below", type=arguments.fraction, default=0.5, metavar="SHARE",
        help="a pair is slow below this share of the usual bandwidth (default: 50%%)")
# fmt: on
