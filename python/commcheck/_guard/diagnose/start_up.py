"""Reports a stall in `init_process_group`, where no rank has a watcher yet.

A rank that is slow to start, in that call or before it, connects to the job's store and says where
it is. A healthy start is over before any of this begins.
"""

from __future__ import annotations

import contextlib
import math
import os
import socket
import sys
import threading
import time
import urllib.parse
import zlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from commcheck import _torch
from commcheck._base import (
    Future,
    NoThread,
    clock,
    log,
    message,
    name_ranks,
    name_seconds,
    settings,
    stacks,
    start_thread,
    table_of,
    timings,
)
from commcheck._comm import usual_warn_after
from commcheck._protocol import seal, unseal
from commcheck._status import Job, first_rank, questions, recorder
from commcheck._store import Connection, StoreClient, StoreLost, elect

_LOOKS = 10  # at the store, within the time after which a rank warns
_UNHEARD = "unknown: it has not started, has not imported torch.distributed, or has no guard"

_current: _StartUp | None = None


class _StartUp:
    def __init__(self, number: int) -> None:
        self.number = number  # of earlier ones in this process
        self.rank = _number("RANK")
        self.size = _number("WORLD_SIZE")
        self.address = os.environ.get("MASTER_ADDR", ""), _number("MASTER_PORT")
        self.store: dist.Store | None = None  # one that has no address
        self.entered = math.inf
        self.over = threading.Event()
        self.pid = os.getpid()
        self._warn_after = settings.read().warn_after or usual_warn_after(math.inf)
        self._prefix = f"start-up/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}-{number}"
        self._shown = False
        self._awaited = False  # some rank is known to wait in init_process_group
        with contextlib.suppress(NoThread):
            start_thread(self._run)
            start_thread(self._record)

    @property
    def _waited(self) -> float:
        return clock.now() - self.entered

    def _run(self) -> None:
        self.over.wait(self._warn_after / 2)
        while not self.over.wait(self._warn_after / _LOOKS):
            if 0 <= self.rank < self.size and self.size > 1:
                # As a job, so that it cannot abort the interpreter at exit.
                job = Future(self._take_part)
                while not (job.wait(0.1) or self.over.is_set()):
                    pass

    def _record(self) -> None:
        def waited() -> float | None:
            return self._waited if self._awaited or self._waited > timings.least_stall else None

        while waited() is None:
            if self.over.wait(timings.record_interval):
                return
        if 0 <= self.rank < self.size and self.size > 1:
            name = f"start-{zlib.crc32(ascii([self.address, self._prefix]).encode()):08x}"
            job = Job(name, self.size, time.time(), os.path.basename(sys.argv[0]))
            recorder.record_start(job, self.rank, waited, self.over)

    def _take_part(self) -> None:
        if _torch.in_loader_worker():
            return self.over.set()
        if (client := self._connect()) is None:
            if self._waited >= self._warn_after and not self._shown:
                self._shown = True
                log.warn(
                    f"commcheck guard: still waiting: init_process_group waited "
                    f"{name_seconds(self._waited)} on rank {self.rank} for the job's store at "
                    f"{self.address[0]}:{self.address[1]}. Rank 0 opens it, unless a launcher does."
                )
            return
        link = StoreClient(client)
        with contextlib.suppress(StoreLost), contextlib.closing(link), link.connect() as store:
            while not self.over.is_set():
                self._look(store)
                self.over.wait(self._warn_after / _LOOKS)
            store.delete(f"{self._prefix}/{self.rank}")

    def _connect(self) -> dist.Store | None:
        if self.store is not None:
            return self.store
        if self.entered == math.inf and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return None  # The program may have a server of its own at that address.
        host, port = self.address
        try:
            socket.create_connection((host, port), 1.0).close()  # torch would retry, and loudly
            return dist.TCPStore(host, port, timeout=timedelta(seconds=5), wait_for_workers=False)
        except (OSError, OverflowError, RuntimeError):
            return None

    def _look(self, store: Connection) -> None:
        waiting, report = f"{self._prefix}/waiting", f"{self._prefix}/report"
        entered = self.entered < math.inf
        if entered:
            store.set(waiting, b"1")
        elif self._has_joined(store, self.rank):  # This process has only inherited the variables.
            return self.over.set()
        if not self._shown and store.has(waiting):
            self._awaited = True
            key = f"{self._prefix}/{self.rank}"
            who = f"{socket.gethostname()}, pid {self.pid}"
            store.set(key, seal([entered, who, "" if entered else stacks.live_stack()], key))
        if self._waited >= self._warn_after and elect(store, f"{report}er"):
            text = self._report(store)
            written_to = first_rank.error_output() if log.warn(text) else ""
            store.set(report, seal([text, written_to], report))
            self._shown = True
        if not self._shown and (found := unseal(store.peek(report), report)):
            self._shown = True
            if self.rank == 0:
                first_rank.show(*found)

    def _report(self, store: Connection) -> str:
        stories, absent = {}, []
        for rank in range(self.size):
            key = f"{self._prefix}/{rank}"
            entered, who, stack = unseal(store.peek(key), key) or (False, "", "")
            if entered:
                stories[rank] = "waiting in init_process_group"
            elif not who and self._has_joined(store, rank):
                stories[rank] = "has joined"
            else:
                stories[rank] = f"{who}, has not called it; now in\n{stack}" if who else _UNHEARD
                absent.append(rank)
        whom = name_ranks(absent) if absent else "the backend to connect ranks that have all come"
        headline = f"init_process_group waited {name_seconds(self._waited)} for {whom}"
        return f"commcheck guard: still waiting: {message(headline, table_of(stories))}"

    def _has_joined(self, store: Connection, rank: int) -> bool:
        """Some backends let a rank go on alone. Its watcher has then registered."""
        joined = Connection(StoreClient(store.client))
        joined.client = _torch.stores.of_default_group(store.client)
        found = questions.read_registration(joined, rank)
        return found is not None and not found.exit_reason


def expect() -> None:
    """For a process that its launcher has made a rank, and that has yet to join."""
    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        _start_up()


def meeting(url: str, rank: int, size: int) -> contextlib.AbstractContextManager[None]:
    parts = urllib.parse.urlparse(url)
    query = dict(urllib.parse.parse_qsl(parts.query))
    facts: dict[str, Any] = {}
    with contextlib.suppress(ValueError):  # torch says what is wrong
        facts["rank"] = rank if rank >= 0 else int(query.get("rank", _number("RANK")))
        facts["size"] = size if size >= 0 else int(query.get("world_size", _number("WORLD_SIZE")))
        if parts.scheme == "tcp":
            facts["address"] = parts.hostname, parts.port
        else:
            facts["address"] = os.environ.get("MASTER_ADDR", ""), _number("MASTER_PORT")
    return (
        _entered(facts, last=False) if parts.scheme in ("tcp", "env") else contextlib.nullcontext()
    )


def connecting(store: dist.Store, rank: int, size: int) -> contextlib.AbstractContextManager[None]:
    store = _torch.stores.without_prefixes(store)
    way = (
        {"address": (store.host, store.port)}
        if isinstance(store, dist.TCPStore)
        else {"store": store}
    )
    return _entered({"rank": rank, "size": size, **way}, last=True)


@contextlib.contextmanager
def _entered(facts: dict[str, Any], last: bool) -> Iterator[None]:
    start_up = _start_up()
    vars(start_up).update(facts, entered=min(start_up.entered, clock.now()))
    try:
        yield
    except BaseException:
        last = True
        raise
    finally:
        if last:
            start_up.store = None
            start_up.over.set()


def _start_up() -> _StartUp:
    global _current
    if _current is None or _current.over.is_set() or _current.pid != os.getpid():
        _current = _StartUp(_current.number + 1 if _current and _current.pid == os.getpid() else 0)
    return _current


def _number(variable: str) -> int:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else -1
