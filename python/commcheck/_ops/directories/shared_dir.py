"""The proof that a directory is shared: one rank creates it, and reads what each rank writes there.

A file system can block for ever, so it is used on another thread while the ranks keep meeting.
"""

import functools
import math
import socket
import threading
from collections.abc import Callable, Collection
from pathlib import Path

from commcheck._base import (
    Deadline,
    Future,
    SharedDirError,
    clip,
    message,
    name_ranks,
    name_some,
    ranks_by_value,
    table,
    timings,
)
from commcheck._comm import Call
from commcheck._ops.directories import file_systems
from commcheck._ops.pickling.collectives import broadcast_object, gather_objects
from commcheck._protocol import EVERYBODY

_PAUSE = 0.2
_PAUSES_AFTER_A_FAILURE = 15  # so that the error also names ranks that fail a moment later
_DONE, _BUSY, _FAILED = b"done", b"busy", b"failed"

_FIX = (
    "  Pass a parent on a file system that every host mounts and every rank may write to, or send",
    "  the data with collect_results or safe_gather_object, which need no files.",
)


def prove_shared(call: Call, path: Path, created: list[Path]) -> None:
    """Creates `path` on the first rank, which adds it to `created`. Leaves it empty."""
    _Proof(call, path, created).run()


def work_together(call: Call, step: str, work: Callable[[], object], busy: bool) -> list[bool]:
    """Runs `work` on the `busy` ranks until all are done, one has failed or time is nearly up.

    Returns for each rank whether it was in the way. `work` fails by returning something.
    """
    future = Future(work) if busy else None
    # Early enough for the rounds that explain the failure. A lone rank has no default time-out.
    margin = min(2.0, call.timeout / 4) if call.timeout else -math.inf
    grace = _PAUSES_AFTER_A_FAILURE
    while True:
        if future is None or future.wait(min(_PAUSE, max(call.remaining - margin, 0.02))):
            state = _FAILED if future and future.result() else _DONE
        else:
            state = _BUSY
        late = call.remaining <= margin
        notes = call.step(step, b"%b,%d" % (state, late), EVERYBODY)
        states, lates = zip(*(note.split(b",") for note in notes), strict=True)
        grace -= _FAILED in states
        if _BUSY not in states or b"1" in lates or not grace:
            fault = _FAILED if _FAILED in states else _BUSY
            return [state == fault for state in states]


class _Proof:
    def __init__(self, call: Call, path: Path, created: list[Path]) -> None:
        self._call = call
        self._path = path
        self._created = created
        self._over = threading.Event()
        self._problems: dict[int, str] = {}  # by the rank at fault, as far as this one knows

    def run(self) -> None:
        first = self._call.comm.group_rank == 0
        try:
            self._step("create", self._create, first)
            self._step("write", self._write, True)
            self._step("read", self._read, first)
        finally:
            self._over.set()

    def _create(self) -> None:
        self._path.mkdir(0o700, parents=True)
        self._created.append(self._path)
        if self._over.is_set():  # the file system answered after the others had given up
            self._path.rmdir()

    def _write(self) -> None:
        rank = self._call.comm.rank
        if self._await({rank: self._path}, "does not see it"):
            self._probe(rank).write_bytes(b"shared\n")

    def _read(self) -> None:
        probes = {rank: self._probe(rank) for rank in self._call.comm.ranks}
        if self._await(probes, f"wrote a file there that rank {self._call.comm.rank} cannot see"):
            for probe in probes.values():
                probe.unlink()

    def _probe(self, rank: int) -> Path:
        return self._path / f".commcheck-rank-{rank}"

    def _await(self, paths: dict[int, Path], problem: str) -> bool:
        """Whether all of `paths` appear. A rank whose path does not has the `problem`."""
        deadline = Deadline(timings.file_system_delay)
        kind, looks = "", 0
        while paths := {rank: path for rank, path in paths.items() if not path.exists()}:
            sample = next(iter(paths.values()))
            kind = kind or file_systems.kind_of(sample)
            local = file_systems.is_local(kind)
            cause = f"is on a local file system, {kind}" if local else f"is on {kind}"
            self._problems = dict.fromkeys(paths, f"{problem}; {self._path.parent} {cause}")
            if local or deadline.expired or self._over.wait(_PAUSE if looks else 0):
                return False
            file_systems.refresh(sample)
            looks += 1
        self._problems = {}
        return True

    def _step(self, name: str, work: Callable[[], None], busy: bool) -> None:
        call, comm = self._call, self._call.comm
        blocked = work_together(call, name, functools.partial(self._try, name, work), busy)
        if not any(blocked):
            return
        silent = {comm.rank: f"got no answer from the file system of {self._path.parent}"}
        own = (self._problems or silent) if blocked[comm.group_rank] else {}
        host = comm.watcher.who.host if comm.size > 1 else socket.gethostname()
        reports = gather_objects(call, None, (host, own))
        hosts = {rank: host for rank, (host, _) in zip(comm.ranks, reports, strict=True)}
        problems = {rank: text for _, found in reports for rank, text in found.items()}
        call.fail(self._error(problems, hosts))

    def _try(self, verb: str, work: Callable[[], None]) -> Collection[int]:
        try:
            work()
        except OSError as error:
            action = "create it" if verb == "create" else f"{verb} in it"
            reason = error.strerror or error
            self._problems = {self._call.comm.rank: f"cannot {action}: {reason}"}
        return self._problems

    def _error(self, problems: dict[int, str], hosts: dict[int, str]) -> SharedDirError:
        first = self._call.comm.ranks[0]
        rows = [
            (ranks, f"on {name_some(hosts[rank] for rank in ranks)}: {clip(text, 500)}")
            for text, ranks in ranks_by_value(problems).items()
        ]
        if first not in problems:
            rows.insert(0, ([first], f"on {hosts[first]}: created it"))
        path = broadcast_object(self._call, 0, str(self._path))
        headline = f"{self._call.title}: {name_ranks(problems)} cannot use the directory {path}"
        return SharedDirError(message(headline, [*table(rows), *_FIX]), problems)
