"""The life of one rank, from the fork to its exit."""

import asyncio
import atexit
import faulthandler
import inspect
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import unittest
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import numpy.random
import torch
import torch.distributed as dist

from commcheck._base import hooks, timings
from commcheck._status import reports
from commcheck._torch import destroy_groups
from commcheck.testing import _linux
from commcheck.testing._faults import armed
from commcheck.testing._imports import shareable_imports
from commcheck.testing._job import RankOutcome, RunRequest
from commcheck.testing._store import Rendezvous

STACK_SIGNAL = signal.SIGRTMIN + 7  # SIGUSR1 and SIGUSR2 belong to the code under test


class Gate:
    """Opens once every process that inherited it has let go of it or died."""

    def __init__(self) -> None:
        self.fd, self._write = os.pipe()

    def let_go(self) -> None:
        if self._write >= 0:
            os.close(self._write)
            self._write = -1

    def wait(self) -> None:
        os.read(self.fd, 1)


@dataclass(frozen=True)
class RankResources:
    """What the ranks inherit from their supervisor."""

    directory: Path
    rendezvous: Rendezvous
    wakeup: int
    all_ready: Gate = field(default_factory=Gate)
    may_leave: Gate = field(default_factory=Gate)

    def outcome_file(self, rank: int) -> Path:
        return self.directory / f"{rank}.outcome"

    def stack_file(self, rank: int) -> Path:
        return self.directory / f"{rank}.stack"


def run_rank(job: RunRequest, rank: int, resources: RankResources) -> None:
    resources.may_leave.let_go()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell job ignores it
    stack_file = os.open(resources.stack_file(rank), os.O_WRONLY | os.O_APPEND)
    faulthandler.enable(stack_file)
    faulthandler.register(STACK_SIGNAL, stack_file)
    pid = os.getpid()
    try:
        outcome = _run(job, rank, resources)
    except BaseException as error:
        if isinstance(error, SystemExit) and rank in job.may_die | job.abandon:
            _finish()
            os._exit(error.code if isinstance(error.code, int) else error.code is not None)
        outcome = _describe(error)
    if os.getpid() != pid:  # the function forked, and this is its child
        os._exit(outcome.kind != "returned")
    draft = resources.outcome_file(rank).with_suffix(".draft")
    draft.write_bytes(pickle.dumps(outcome))
    draft.rename(resources.outcome_file(rank))
    os.write(resources.wakeup, b"\0")
    if outcome.kind != "returned":
        # Leaving now would bury this failure under the others' "connection closed by peer".
        resources.may_leave.wait()
    _finish()


def _run(job: RunRequest, rank: int, resources: RankResources) -> RankOutcome:
    _become_like_caller(job, rank, resources.rendezvous)
    os.environ.setdefault("COMMCHECK_RUNTIME_DIR", str(resources.directory / "runtime"))
    reports.default_folder = str(resources.directory / reports.DEFAULT)
    for name, seconds in job.timings.items():
        setattr(timings, name, seconds)
    with shareable_imports() as imported:
        fn = job.function.open()
    if job.gpus:
        torch.cuda.set_device(job.gpus[rank])
    if job.init:
        limit = job.group_timeout
        options: Any = {} if limit is None else {"timeout": timedelta(seconds=limit)}
        dist.init_process_group(
            job.backend,
            init_method=os.environ["COMMCHECK_TEST_INIT_METHOD"],
            rank=rank,
            world_size=job.world_size,
            **options,
        )
    # A rank that ends while another still connects to it would fail that one's start.
    resources.all_ready.let_go()
    resources.all_ready.wait()
    with armed(job.faults, rank):
        result = fn(rank)
        if inspect.iscoroutine(result):
            result = asyncio.run(result)
    try:
        pickled = cloudpickle.dumps(result)
    except Exception as error:
        raise TypeError(f"the result cannot be sent back to the caller: {error}") from None
    return RankOutcome("returned", time.monotonic(), pickled, imported=tuple(imported))


def _become_like_caller(job: RunRequest, rank: int, rendezvous: Rendezvous) -> None:
    if job.places:
        _linux.enter_namespaces(job.places[rank].pid, "net", "uts", "mnt")
    os.chdir(job.cwd)
    sys.argv[:] = job.argv
    os.environ.clear()
    os.environ.update(job.environments[rank] | rendezvous.environment)
    rendezvous.join(rank)
    # A new process would have read these at its start, and drawn seeds of its own.
    vars(sys.modules["tempfile"])["tempdir"] = None
    dist.set_debug_level_from_env()
    if (threads := os.environ["OMP_NUM_THREADS"]).isdecimal() and int(threads):
        torch.set_num_threads(int(threads))
    torch.default_generator.seed()
    numpy.random.seed()


def _describe(error: BaseException) -> RankOutcome:
    now = time.monotonic()
    pytest = sys.modules.get("pytest")
    if pytest and isinstance(error, pytest.xfail.Exception):
        return RankOutcome("xfailed", now, summary=str(error))
    if isinstance(error, unittest.SkipTest) or (
        pytest and isinstance(error, pytest.skip.Exception)
    ):
        return RankOutcome("skipped", now, summary=str(error))
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:
        pickled = b""
    first_line = str(error).partition("\n")[0]
    summary = f"{type(error).__name__}: {first_line}".removesuffix(": ")
    text = "".join(traceback.format_exception(type(error), error, frames))
    return RankOutcome("raised", now, pickled, summary, text)


def _finish() -> None:
    """End as a script does, except for tearing down modules, which takes torch half a second."""
    if dist.is_initialized():
        destroy_groups()
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    for hook in hooks.before_bare_exit:
        hook()
