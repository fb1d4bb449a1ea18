"""Joins the launcher's job, or starts local ranks."""

import math
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.context import ForkProcess

import psutil

from commcheck._base import launcher
from commcheck._cli.bench import placement
from commcheck._cli.bench.files import check_files
from commcheck._cli.bench.findings import USAGE, Abort
from commcheck._cli.bench.options import Options
from commcheck._cli.bench.placement import Placement

_REPORT_SECONDS = 120.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def launch(options: Options) -> int:
    # When a rank dies, torch's warnings would bury the verdict under every survivor's C++ stack.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    claims = launcher.claims()
    claim = placement.launching_claim(claims)
    if claim is None or (claim.size == 1 and options.nproc):
        check_files(options)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        place = placement.alone()
        ways = options.nproc or options.ranks_per_process or _default_local_ranks(options)
    elif options.nproc in (None, claim.size, claim.local_size):
        place = placement.under_launcher(claim, claims, options.timeout)
        ways = options.ranks_per_process or 1
    else:
        raise Abort(
            USAGE,
            f"--nproc is for running alone, but {claim.launcher} has started {claim.size} ranks "
            f"({claim.variables['size']}); drop it, or give -g for several ranks a process",
        )

    from commcheck._cli.bench.rank import run_rank

    if ways == 1:
        return run_rank(options, place)
    return _fork_ranks(lambda own: run_rank(options, own), place.split(ways), options.timeout)


def _default_local_ranks(options: Options) -> int:
    import torch

    # device_count() asks NVML, which leaves CUDA free to start after a fork.
    return (options.workload.backend != "gloo" and torch.cuda.device_count()) or 2


def _fork_ranks(run: Callable[[Placement], int], places: list[Placement], timeout: float) -> int:
    """Forking after torch's import pays for that import once, not once a rank."""

    def child(place: Placement) -> None:
        if place.listener and place.rank != 0:
            place.listener.close()
        threading.Thread(target=_stop_when_orphaned, daemon=True).start()
        sys.exit(run(place))

    context = multiprocessing.get_context("fork")
    ranks = {place.rank: context.Process(target=child, args=(place,)) for place in places}
    for process in ranks.values():
        process.start()
    if places[0].listener:
        places[0].listener.close()

    def forward(number: int, _: object) -> None:
        for process in ranks.values():
            if process.pid and process.is_alive():
                os.kill(process.pid, number)

    for number in _STOP_SIGNALS:
        signal.signal(number, forward)

    return _reap(ranks, timeout + _REPORT_SECONDS)


def _reap(ranks: dict[int, ForkProcess], patience: float) -> int:
    """The ranks end the run by themselves. Only a frozen one has to be killed."""
    statuses = []
    deadline = math.inf
    while ranks and time.monotonic() < deadline:
        multiprocessing.connection.wait([process.sentinel for process in ranks.values()], 0.5)
        for rank, status in [(rank, process.exitcode) for rank, process in ranks.items()]:
            if status is None:
                continue
            del ranks[rank]
            if status < 0:
                cause = signal.strsignal(-status)
                print(f"commcheck-bench: rank {rank} died: {cause}", file=sys.stderr)
            statuses.append(1 if status < 0 else status)
            deadline = min(deadline, time.monotonic() + patience)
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
