"""One process for each run: forks the ranks, watches them, and leaves none behind."""

import contextlib
import functools
import os
import pickle
import selectors
import shutil
import signal
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal

import psutil

from commcheck._base import Deadline
from commcheck.testing import _linux, _rank
from commcheck.testing._job import RankOutput, RankProcess, RunReport, RunRequest, has_failed
from commcheck.testing._store import Rendezvous

_START_ALLOWANCE = 60.0  # a short time-out is for the function, not for imports and connecting
_GRACE = 0.5  # after one rank has failed, for the others to fail too
_STACK_ALLOWANCE = 3.0
_EXIT_ALLOWANCE = 3.0


@dataclass
class _Pipe:
    rank: int
    stream: Literal["stdout", "stderr"]
    unfinished: bytes = b""


def supervise(job: RunRequest, connection: Connection) -> None:
    _linux.adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Not a TemporaryDirectory: the first rank to run its exit handlers would remove that.
    directory = Path(tempfile.mkdtemp(prefix="commcheck-ranks-"))
    with contextlib.suppress(EOFError, ConnectionError):  # the caller has hung up
        try:
            supervisor = _Supervisor(job, connection, directory)
            report = supervisor.watch()
        finally:
            _kill_descendants()
            shutil.rmtree(directory)
        supervisor.flush_output()
        connection.send(report)


class _Supervisor:
    def __init__(self, job: RunRequest, connection: Connection, directory: Path) -> None:
        self._job = job
        self._connection = connection
        rendezvous = Rendezvous(job, directory)  # first: the store's process must hold no gate
        self._wakeup, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._resources = _rank.RankResources(directory, rendezvous, wakeup)
        self._started = self._aborted = False
        self._pipes: dict[int, _Pipe] = {}
        self._ranks = [RankProcess(self._fork(rank)) for rank in range(job.world_size)]
        rendezvous.close()
        self._resources.all_ready.let_go()
        self._selector = selectors.PollSelector()
        all_ready = self._resources.all_ready.fd
        for source in (connection.fileno(), self._wakeup, all_ready, *self._pipes):
            self._selector.register(source, selectors.EVENT_READ)
        signal.set_wakeup_fd(wakeup)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, self._abort)

    def _abort(self, *_: object) -> None:
        # Only a flag: an exception from here could interrupt the clean-up.
        self._aborted = True

    def _fork(self, rank: int) -> int:
        self._resources.stack_file(rank).touch()
        (stdout, to_stdout), (stderr, to_stderr) = os.pipe(), os.pipe()
        self._pipes |= {stdout: _Pipe(rank, "stdout"), stderr: _Pipe(rank, "stderr")}
        pid = _linux.fork(functools.partial(self._become_rank, rank, to_stdout, to_stderr))
        os.close(to_stdout)
        os.close(to_stderr)
        return pid

    def _become_rank(self, rank: int, stdout: int, stderr: int) -> None:
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        self._connection.close()
        for descriptor in (stdout, stderr, *self._pipes):
            os.close(descriptor)
        _rank.run_rank(self._job, rank, self._resources)

    def watch(self) -> RunReport:
        limit = max(self._job.timeout, _START_ALLOWANCE)
        in_time = self._wait(lambda: self._started or self._failed(), limit)
        if in_time:
            limit = self._job.timeout
            in_time = self._wait(lambda: self._failed() or self._ended(), limit)
        if in_time and not self._failed():
            return RunReport(self._ranks)
        if in_time:
            self._wait(lambda: not self._busy(), _GRACE)
        # What happens from here on is our doing, so it stays out of the report.
        states = [replace(state) for state in self._ranks]
        self._request_stacks(self._busy() if in_time else self._alive())
        for rank, state in enumerate(states):
            state.stack = self._resources.stack_file(rank).read_text(errors="replace")
        for rank in self._busy():
            os.kill(self._ranks[rank].pid, signal.SIGKILL)
        self._resources.may_leave.let_go()
        if in_time:
            self._wait(lambda: not self._alive(), _EXIT_ALLOWANCE)
        return RunReport(states, hung_after=None if in_time else limit)

    def _alive(self) -> list[int]:
        return [rank for rank, state in enumerate(self._ranks) if state.exit_code is None]

    def _busy(self) -> list[int]:
        return [rank for rank in self._alive() if self._ranks[rank].outcome is None]

    def _failed(self) -> bool:
        return any(has_failed(self._job, *entry) for entry in enumerate(self._ranks))

    def _ended(self) -> bool:
        return all(
            rank in self._job.abandon or (rank in self._job.may_die and self._ranks[rank].stopped)
            for rank in self._alive()
        )

    def _request_stacks(self, ranks: list[int]) -> None:
        # Stopped ranks go last: once continued, they may free the others from where they hang.
        for stopped in (False, True):
            asked = [rank for rank in ranks if self._ranks[rank].stopped == stopped]
            for rank in asked:
                # On another thread, the dump would race with the main thread moving on.
                _linux.signal_main_thread(self._ranks[rank].pid, _rank.STACK_SIGNAL)
                os.kill(self._ranks[rank].pid, signal.SIGCONT)
            Deadline(_STACK_ALLOWANCE).poll(functools.partial(self._have_dumped, asked))

    def _have_dumped(self, ranks: list[int]) -> bool:
        """The main thread comes last in a dump, and the rank's first frame last in that."""
        end = f" in {_rank.run_rank.__name__}\n".encode()
        return all(end in self._resources.stack_file(rank).read_bytes() for rank in ranks)

    def _wait(self, done: Callable[[], bool], seconds: float) -> bool:
        deadline = Deadline(seconds)
        while True:
            if self._aborted:
                raise EOFError
            self._update_ranks()
            if done():
                return True
            if deadline.expired:
                return False
            for key, _ in self._selector.select(min(deadline.remaining, 60)):
                if key.fd == self._connection.fileno():
                    raise EOFError
                if key.fd == self._resources.all_ready.fd:
                    self._started = True
                    self._selector.unregister(key.fd)
                elif key.fd == self._wakeup:
                    os.read(self._wakeup, 4096)
                else:
                    self._forward(key.fd)

    def _update_ranks(self) -> None:
        for rank in self._alive():
            state = self._ranks[rank]
            changed, status = os.waitpid(state.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if changed:
                state.stopped = os.WIFSTOPPED(status)
                if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                    state.exit_code = os.waitstatus_to_exitcode(status)
            if state.outcome is None and (file := self._resources.outcome_file(rank)).exists():
                state.outcome = pickle.loads(file.read_bytes())

    def _forward(self, descriptor: int) -> None:
        pipe = self._pipes[descriptor]
        data = os.read(descriptor, 1 << 16)
        *lines, pipe.unfinished = (pipe.unfinished + data).split(b"\n")
        if not data:
            lines += [pipe.unfinished] if pipe.unfinished else []
            self._selector.unregister(descriptor)
            del self._pipes[descriptor]
        if lines:
            self._connection.send(RankOutput(pipe.rank, pipe.stream, lines))

    def flush_output(self) -> None:
        while self._pipes:
            self._forward(next(iter(self._pipes)))


def _kill_descendants() -> None:
    """Orphans become our children, so this also ends whatever the ranks started."""
    while children := psutil.Process().children():
        for child in children:
            os.kill(child.pid, signal.SIGKILL)
        for child in children:
            os.waitpid(child.pid, 0)
