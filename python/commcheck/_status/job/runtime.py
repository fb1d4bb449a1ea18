"""The live records: a few files for each rank, in a folder on its machine that only the user reads.

`STEM.json` is the rank's record, `STEM.calls` its call log, and `STEM.workerPID` a DataLoader
worker's stack.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from commcheck._base import DEAD, RUNNING, Identity, timings
from commcheck._native import host
from commcheck._status.job import files
from commcheck._status.job.call_log import read_calls
from commcheck._status.job.files import RankFile, Unreadable

_OWN_FILE = re.compile(r"\.?(rank\d+-[0-9a-f]{16})\.(json|calls|worker\d+)(\.[0-9a-f]{8})?")


def folders() -> list[Path]:
    """A rank takes the first that it can use. Another shell's variables may differ from its."""
    if chosen := os.environ.get("COMMCHECK_RUNTIME_DIR"):
        return [Path(os.path.abspath(chosen))]
    user, session = os.geteuid(), os.environ.get("XDG_RUNTIME_DIR", "")
    usual = [Path(session, "commcheck")] if os.path.isabs(session) else []
    return [*usual, Path(f"/dev/shm/commcheck.{user}"), Path(f"/tmp/commcheck.{user}")]


class LiveFiles:
    """Those of this rank. Each method may block, and `open` and `write` raise OSError."""

    def __init__(self, rank: int) -> None:
        self.stem: Path | None = None
        self.folder: Path | None = None  # it has the neighbours' files, also after `remove`
        self.has_call_log = False
        self._folders = folders()
        self._name = f"rank{rank}-{uuid.uuid4().hex[:16]}"
        self._is_chosen = bool(os.environ.get("COMMCHECK_RUNTIME_DIR"))

    def open(self, with_calls: bool = True) -> None:
        # More than once, because the last rank of another job may be removing the folder.
        for folder in [each for each in self._folders for _ in range(3)]:
            with contextlib.suppress(OSError):
                folder.mkdir(0o700, parents=self._is_chosen, exist_ok=True)
                if _is_private(folder):
                    log = folder / f"{self._name}.calls"
                    files.replace_privately(log, bytes(host.CALL_LOG_BYTES))
                    self.folder, self.stem = folder, folder / self._name
                    with log.open("r+b") as file:
                        self.has_call_log = with_calls and host.back_call_log(file.fileno())
                    return
        raise OSError(f"none of {', '.join(map(str, self._folders))} is private and writable")

    def write(self, file: RankFile) -> None:
        if self.stem is not None:
            files.write_rank(self.stem.with_suffix(".json"), file)

    def remove(self) -> None:
        if (stem := self.stem) is not None:
            self.stem = None
            files.remove(*stem.parent.glob(f"*{stem.name}.*"))
            if not self._is_chosen:
                with contextlib.suppress(OSError):
                    stem.parent.rmdir()


def read_all(me: Identity, where: list[Path] | None = None) -> Iterator[tuple[Path, RankFile]]:
    """The records on this machine, with the present state of their processes."""
    of_session = [] if os.environ.get("COMMCHECK_RUNTIME_DIR") else [_session_folder()]
    for folder in where or dict.fromkeys([*folders(), *of_session]):
        for path in _own_files(folder):
            if path.suffix == ".json":
                with contextlib.suppress(Unreadable):
                    yield path, _as_it_is_now(path, files.read_rank(path), me)


def is_running(file: RankFile) -> bool:
    """Of a process in another container, only the age of its record can be seen."""
    status = file.record.status
    if status.exit_reason or status.state == DEAD:
        return False
    return status.state is not None or time.time() < file.record.time + timings.warn_after


def sweep(folder: Path, me: Identity) -> None:
    """Removes the files of jobs whose processes on this machine have all gone."""
    known = {path.stem: file for path, file in read_all(me, [folder])}
    states = [(file.job.id, file.record.status.state) for file in known.values()]
    alive = {job for job, state in states if state not in (DEAD, None)}
    for path in _own_files(folder):
        file = known.get(path.name.lstrip(".").partition(".")[0])
        if file and file.job.id in alive:
            continue
        with contextlib.suppress(OSError):
            is_old = time.time() > path.stat().st_mtime + timings.unclaimed_record_life
            if (file and file.record.status.state == DEAD) or (is_old and not _is_recent(file)):
                path.unlink()


def _is_recent(file: RankFile | None) -> bool:
    return file is not None and time.time() < file.record.time + timings.unclaimed_record_life


def _as_it_is_now(path: Path, file: RankFile, me: Identity) -> RankFile:
    record, status = file.record, file.record.status
    state = status.who.state(me) if status.who and status.who.pid > 0 else None
    is_fresh = state in (RUNNING, None) and time.time() < record.time + timings.record_life
    calls = record.calls
    with contextlib.suppress(OSError):
        calls = calls or read_calls(files.read_bytes(path.with_suffix(".calls")))
    status = status._replace(state=state, answered=is_fresh and not status.exit_reason)
    return file._replace(record=record._replace(status=status, calls=calls))


def _session_folder() -> Path:
    return Path(f"/run/user/{os.geteuid()}/commcheck")


def _own_files(folder: Path) -> list[Path]:
    try:
        names = os.listdir(folder) if _is_private(folder) else []
    except OSError:
        return []
    return [folder / name for name in sorted(names) if _OWN_FILE.fullmatch(name)]


def _is_private(folder: Path) -> bool:
    """Anybody can make a folder or a link of that name in /tmp."""
    link, facts = folder.lstat(), folder.stat()
    is_own = link.st_uid == facts.st_uid == os.geteuid()
    return is_own and stat.S_ISDIR(facts.st_mode) and not facts.st_mode & stat.S_IWOTH
