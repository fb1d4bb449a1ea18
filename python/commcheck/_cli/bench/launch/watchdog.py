"""Ends the run on every rank together, whether it finished, failed, hung or was interrupted.

Every rank posts heartbeats to the store, and the first and the last rank judge them. Store calls
can block for ever, so they run on a thread that the main thread can abandon.
"""

import contextlib
import functools
import queue
import socket
import threading
import time
from dataclasses import asdict
from typing import Any

import torch.distributed as dist

from commcheck._base import LOOPBACK, Deadline, start_thread
from commcheck._cli.bench import findings
from commcheck._cli.bench.findings import BenchFinding
from commcheck._cli.bench.heartbeat import Heartbeat
from commcheck._cli.bench.launch.diagnosis import REPORT_SECONDS, Ending, HeartbeatMonitor
from commcheck._cli.bench.measure.coordinator import NEVER, read
from commcheck._cli.bench.measure.progress import RankProgress
from commcheck._cli.bench.placement import Placement
from commcheck._protocol import seal, unseal
from commcheck._torch import stores

_TICK_SECONDS = 0.2
_GRACE_SECONDS = 2.0


class Watchdog:
    def __init__(self, placement: Placement, progress: RankProgress, timeout: float) -> None:
        self._placement, self._progress, self._timeout = placement, progress, timeout
        self._tick = max(_TICK_SECONDS, placement.size / 1000)
        self._grace = min(timeout / 2, _GRACE_SECONDS) + 2 * self._tick
        self._stores: queue.SimpleQueue[tuple[dist.Store, dist.Store]] = queue.SimpleQueue()
        self._endings: queue.SimpleQueue[Ending] = queue.SimpleQueue()
        self._reported = threading.Event()
        self._status: int | None = None
        self._contacts = 0
        self._obstacle = ""
        self._thread = start_thread(self._run, name="watchdog")

    def stores(self) -> tuple[dist.Store, dist.Store]:
        """Waits for two connections: one for the coordinator, one for the process group."""
        return self._stores.get()

    def wait_for_ending(self) -> Ending:
        contacts, silence, grace = 0, Deadline(self._timeout), Deadline(self._grace)
        while True:
            with contextlib.suppress(queue.Empty):
                return self._endings.get(timeout=self._tick)
            if contacts != self._contacts:
                contacts = self._contacts
                silence, grace = Deadline(self._timeout), Deadline(self._grace)
            if self._progress.trouble is None:
                grace = Deadline(self._grace)
            elif grace.expired:
                return self._without_store("no answer")
            if silence.expired:
                return self._without_store(f"no answer for {self._timeout:g} s{self._obstacle}")

    def leave(self, ending: Ending, status: int) -> int:
        """Returns the reporter's exit status once its report is out.

        A launcher kills every rank as soon as one fails, so none may leave earlier.
        """
        reporting = ending.reporter == self._placement.rank
        if reporting:
            self._status = status
        self._reported.set()
        if ending.readers:
            self._thread.join(2 * self._grace if reporting else REPORT_SECONDS)
        return (status or 1) if self._status is None else self._status

    @property
    def stopped(self) -> bool:
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            store = self._connect()
            ending = self._watch(store)
            self._endings.put(ending)
            self._share_status(store, ending)
        except Exception as error:
            self._endings.put(self._without_store(str(error).partition("\n")[0]))

    def _connect(self) -> dist.Store:
        placement, rank = self._placement, self._placement.rank
        while not placement.hosts_store and (obstacle := _obstacle(placement)):
            self._obstacle = f" ({obstacle})"
            time.sleep(self._tick)
        self._obstacle = ""
        self._server = server = _open_store(placement)
        # torchrun's store outlives a restart, keys and all.
        arrival = server.add(f"commcheck-bench/arrivals/{rank}", 1)
        prefix = f"commcheck-bench/{arrival if placement.agent_hosts_store else 1}"
        store = dist.PrefixStore(prefix, server)
        self._shared = stores.PrefixedClient(stores.usable(server), f"{prefix}/")
        size = int(self._shared.compare_set("size", b"", b"%d" % placement.size))
        if size != placement.size:
            self._reject(f"rank {rank} counts {placement.size} ranks, but others {size}")
        elif arrival > 1 and not placement.agent_hosts_store:
            self._reject(f"two processes claim rank {rank}")
        else:
            own, group = (dist.PrefixStore(f"{prefix}/{use}", _connect(placement)) for use in "cg")
            self._stores.put((own, group))
        return store

    def _reject(self, message: str) -> None:
        finding = BenchFinding(findings.MISSING_RANK, message, [self._placement.rank])
        self._propose(Ending([finding], 0, 2))

    def _propose(self, ending: Ending) -> None:
        """The first ending holds."""
        self._shared.compare_set("ending", b"", seal([asdict(ending)], "ending"))

    def _watch(self, store: dist.Store) -> Ending:
        size, launcher = self._placement.size, self._placement.launcher
        keys = [f"heartbeat/{rank}" for rank in range(size)]
        own = keys[self._placement.rank]
        monitor: HeartbeatMonitor | None = None
        step, stuck = -1, Deadline(self._timeout)
        while not self._shared.check(["ending"]):
            store.set(own, seal(asdict(self._progress.heartbeat()), own).decode())
            self._contacts += 1
            if step != self._progress.step:
                step, stuck = self._progress.step, Deadline(self._timeout)
            # Any rank stands in when both judges seem to be gone.
            limit = 2 * self._grace if self._progress.trouble else self._timeout + self._grace
            judges = own in (keys[0], keys[-1]) or stuck.elapsed > limit
            if monitor is None and judges:
                for key in keys:
                    self._shared.compare_set(key, b"", b"absent")  # multi_get would wait for it
                monitor = HeartbeatMonitor(size, launcher, self._timeout, self._grace)
                watch = Deadline(self._timeout)
            if monitor and (ending := monitor.observe(watch.elapsed, _heartbeats(store, keys))):
                self._propose(ending)
            else:
                time.sleep(self._tick)
        fields = read(store, "ending")
        return Ending([BenchFinding(**each) for each in fields.pop("findings")], **fields)

    def _share_status(self, store: dist.Store, ending: Ending) -> None:
        if ending.reporter == self._placement.rank:
            self._reported.wait()
            store.set("status", str(self._status))
        else:
            self._status = int(store.get("status"))
        store.add("left", 1)
        if self._placement.hosts_store:
            Deadline(self._grace).poll(lambda: store.add("left", 0) >= ending.readers, 0.005, 0.05)

    def _without_store(self, cause: str) -> Ending:
        """Each rank then reports by itself."""
        placement, trouble, rank = self._placement, self._progress.trouble, self._placement.rank
        if trouble and trouble.kind in (findings.USAGE, findings.INTERRUPTED):
            return Ending([trouble], rank, 0)
        store = f"the store at {placement.address}:{placement.port}: {cause}"
        kind, ranks = findings.MISSING_RANK, []
        if placement.hosts_store:
            kind, ranks, message = findings.ERROR, [rank], f"rank {rank} cannot host {store}"
        elif placement.agent_hosts_store:
            message = f"rank {rank} cannot reach torchrun's host and {store}"
        else:
            fate = "is dead, frozen or cut off" if self._contacts else "has not joined"
            host = f"the first task on {placement.address}"
            if placement.first_on_master is None:
                host, ranks = "rank 0", [0]
            message = f"{host} {fate}: rank {rank} cannot reach {store}"
        return Ending([BenchFinding(kind, message, ranks)], rank, 0)


def _heartbeats(store: dist.Store, keys: list[str]) -> dict[int, Heartbeat]:
    beats = {}
    for rank, fields in enumerate(map(unseal, store.multi_get(keys), keys)):
        if fields:  # else not there yet, or damaged on the way
            trouble = fields["trouble"] and BenchFinding(**fields["trouble"])
            beats[rank] = Heartbeat(**fields | {"trouble": trouble})
    return beats


def _obstacle(placement: Placement) -> str | None:
    """Why the store cannot be reached yet. torch's own retries are slow and print C++ stacks."""
    try:
        socket.create_connection((placement.address, placement.port), timeout=2).close()
    except (OSError, UnicodeError) as error:
        return str(error)
    return None


def _open_store(placement: Placement) -> Any:
    if not placement.hosts_store:
        return _connect(placement)
    listener, address = placement.listener, (placement.address, placement.port)
    if listener is None and placement.address == LOOPBACK:
        listener = socket.create_server(address, backlog=socket.SOMAXCONN)
    serve: Any = functools.partial(stores.serve_from, listener) if listener else dist.TCPStore
    return serve(*address, is_master=True, timeout=NEVER, wait_for_workers=False)


def _connect(placement: Placement) -> dist.Store:
    return dist.TCPStore(placement.address, placement.port, timeout=NEVER, wait_for_workers=False)
