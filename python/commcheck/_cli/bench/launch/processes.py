"""Joins the launcher's job, or starts local ranks."""

import math
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.context import ForkProcess

import psutil

from commcheck._base import Deadline, launcher, start_thread
from commcheck._cli.bench.findings import USAGE, Abort
from commcheck._cli.bench.launch import discovery
from commcheck._cli.bench.launch.diagnosis import REPORT_SECONDS
from commcheck._cli.bench.options import BenchOptions
from commcheck._cli.bench.placement import Placement
from commcheck._cli.bench.report.files import check_files

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def launch(options: BenchOptions) -> int:
    # When a rank dies, torch's warnings would bury the verdict under every survivor's C++ stack.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    claims = launcher.claims()
    claim = discovery.launching_claim(claims)
    if claim is None or (claim.size == 1 and options.nproc):
        check_files(options)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        placement = discovery.alone()
        ways = options.nproc or options.ranks_per_process or _default_local_ranks(options)
    elif options.nproc in (None, claim.size, claim.local_size):
        placement = discovery.under_launcher(claim, claims, options.timeout)
        ways = options.ranks_per_process or 1
    else:
        raise Abort(
            USAGE,
            f"--nproc is for running alone, but {claim.launcher} has started {claim.size} ranks "
            f"({claim.variables['size']}); drop it, or give -g for several ranks a process",
        )

    from commcheck._cli.bench.launch.rank import run_rank

    if ways == 1:
        return run_rank(options, placement)
    return _fork_ranks(lambda own: run_rank(options, own), placement.split(ways), options.timeout)


def _default_local_ranks(options: BenchOptions) -> int:
    import torch

    # device_count() asks NVML, which leaves CUDA free to start after a fork.
    return (options.workload.backend != "gloo" and torch.cuda.device_count()) or 2


def _fork_ranks(
    run: Callable[[Placement], int], placements: list[Placement], timeout: float
) -> int:
    """Forking after torch's import pays for that import once, not once a rank."""

    def child(placement: Placement) -> None:
        if placement.listener and placement.rank != 0:
            placement.listener.close()
        start_thread(_stop_when_orphaned)
        sys.exit(run(placement))

    context = multiprocessing.get_context("fork")
    ranks = {
        placement.rank: context.Process(target=child, args=(placement,)) for placement in placements
    }
    for process in ranks.values():
        process.start()
    if placements[0].listener:
        placements[0].listener.close()

    def forward(number: int, _: object) -> None:
        for process in ranks.values():
            if process.pid and process.is_alive():
                os.kill(process.pid, number)

    for number in _STOP_SIGNALS:
        signal.signal(number, forward)

    return _reap(ranks, timeout + REPORT_SECONDS)


def _reap(ranks: dict[int, ForkProcess], seconds: float) -> int:
    """The ranks end the run by themselves. Only a frozen one has to be killed."""
    statuses = []
    deadline = Deadline(math.inf)
    while ranks and not deadline.expired:
        multiprocessing.connection.wait([process.sentinel for process in ranks.values()], 0.5)
        for rank, status in [(rank, process.exitcode) for rank, process in ranks.items()]:
            if status is None:
                continue
            del ranks[rank]
            if status < 0:
                cause = signal.strsignal(-status)
                print(f"commcheck-bench: rank {rank} died: {cause}", file=sys.stderr)
            statuses.append(1 if status < 0 else status)
            deadline = deadline.capped(seconds)
        if statuses and all(_is_frozen(process) for process in ranks.values()):
            break
    for process in ranks.values():
        process.kill()
        process.join()
    return min(filter(None, statuses), default=1 if ranks else 0)


def _is_frozen(process: ForkProcess) -> bool:
    return psutil.Process(process.pid).status() == psutil.STATUS_STOPPED


def _stop_when_orphaned() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
