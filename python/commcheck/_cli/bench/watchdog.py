"""Ends the run on every rank together, whether it finished, failed, hung or was interrupted.

Every rank posts heartbeats to the store, and the first and the last rank judge them. Store calls
can block for ever, so they run on a thread that the main thread can abandon.
"""

import contextlib
import queue
import threading
import time
from dataclasses import asdict

import torch.distributed as dist

from commcheck._cli.bench import channel, findings
from commcheck._cli.bench.diagnosis import Ending, Heartbeat, Judge
from commcheck._cli.bench.findings import Finding
from commcheck._cli.bench.placement import Placement
from commcheck._cli.bench.pulse import Pulse
from commcheck._cli.envelope import DamagedError, seal, unseal

_REPORT_SECONDS = 120.0
_POLL_SECONDS = 0.05


class _Stopwatch:
    """Counts only time in which this process ran, so that Ctrl-Z and `fg` are no time-out."""

    def __init__(self) -> None:
        self._elapsed = 0.0
        self._last = time.monotonic()

    def read(self, longest_gap: float) -> float:
        now = time.monotonic()
        self._elapsed += min(now - self._last, longest_gap)
        self._last = now
        return self._elapsed


class Watchdog:
    def __init__(self, place: Placement, pulse: Pulse, timeout: float) -> None:
        self._place, self._pulse, self._timeout = place, pulse, timeout
        self._tick = max(0.2, place.size / 1000)
        self._grace = min(timeout / 2, 2.0) + 2 * self._tick
        self._stores: queue.SimpleQueue[tuple[dist.Store, dist.Store]] = queue.SimpleQueue()
        self._endings: queue.SimpleQueue[Ending] = queue.SimpleQueue()
        self._reported = threading.Event()
        self._status: int | None = None
        self._contacts = 0
        self._obstacle = ""
        self._thread = threading.Thread(target=self._run, name="watchdog", daemon=True)
        self._thread.start()

    def stores(self) -> tuple[dist.Store, dist.Store]:
        """Waits for two connections: one for the channel, one for the process group."""
        return self._stores.get()

    def wait_for_ending(self) -> Ending:
        clock = _Stopwatch()
        contacts, last_contact, last_well = 0, 0.0, 0.0
        while True:
            with contextlib.suppress(queue.Empty):
                return self._endings.get(timeout=self._tick)
            now = clock.read(5 * self._tick)
            if contacts != self._contacts:
                contacts, last_contact = self._contacts, now
            if self._pulse.trouble is None:
                last_well = now
            elif now - max(last_contact, last_well) > self._grace:
                return self._without_store("no answer")
            if now - last_contact > self._timeout:
                return self._without_store(f"no answer for {self._timeout:g} s{self._obstacle}")

    def leave(self, ending: Ending, status: int) -> int:
        """Returns the speaker's exit status once its report is out.

        A launcher kills every rank as soon as one fails, so none may leave earlier.
        """
        speaking = ending.speaker == self._place.rank
        if speaking:
            self._status = status
        self._reported.set()
        if ending.listeners:
            self._thread.join(2 * self._grace if speaking else _REPORT_SECONDS)
        return (status or 1) if self._status is None else self._status

    @property
    def stopped(self) -> bool:
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            store = self._connect()
            ending = self._watch(store)
            self._endings.put(ending)
            self._part(store, ending)
        except Exception as error:
            self._endings.put(self._without_store(str(error).partition("\n")[0]))

    def _connect(self) -> dist.Store:
        place = self._place
        while not place.hosts_store and (obstacle := channel.obstacle(place)):
            self._obstacle = f" ({obstacle})"
            time.sleep(self._tick)
        self._obstacle = ""
        self._server = server = channel.open_store(place)
        # torchrun's store outlives a restart, keys and all.
        arrival = server.add(f"commcheck-bench/arrivals/{place.rank}", 1)
        prefix = f"commcheck-bench/{arrival if place.agent_hosts_store else 1}"
        store = dist.PrefixStore(prefix, server)
        size = int(store.compare_set("size", "", str(place.size)))
        if size != place.size:
            self._reject(store, f"rank {place.rank} counts {place.size} ranks, but others {size}")
        elif arrival > 1 and not place.agent_hosts_store:
            self._reject(store, f"two processes claim rank {place.rank}")
        else:
            own, group = (dist.PrefixStore(f"{prefix}/{use}", server.clone()) for use in "cg")
            self._stores.put((own, group))
        return store

    def _reject(self, store: dist.Store, message: str) -> None:
        finding = Finding(findings.MISSING_RANK, message, [self._place.rank])
        store.compare_set("ending", "", seal(asdict(Ending([finding], 0, 2))))

    def _watch(self, store: dist.Store) -> Ending:
        place = self._place
        keys = [f"heartbeat/{rank}" for rank in range(place.size)]
        judge: Judge | None = None
        clock = _Stopwatch()
        step, stepped = -1, 0.0
        while not store.check(["ending"]):
            store.set(keys[place.rank], seal(asdict(self._pulse.heartbeat())))
            self._contacts += 1
            now = clock.read(5 * self._tick)
            if step != self._pulse.step:
                step, stepped = self._pulse.step, now
            # Any rank stands in when both judges seem to be gone.
            patience = 2 * self._grace if self._pulse.trouble else self._timeout + self._grace
            if judge is None and (place.rank in (0, place.size - 1) or now - stepped > patience):
                for key in keys:
                    store.compare_set(key, "", "absent")  # multi_get would wait for it
                judge = Judge(place.size, place.launcher, self._timeout, self._grace)
                clock, now = _Stopwatch(), 0.0
            if judge and (ending := judge.observe(now, _heartbeats(store.multi_get(keys)))):
                store.compare_set("ending", "", seal(asdict(ending)))
            else:
                time.sleep(self._tick)
        fields = channel.read(store, "ending")
        return Ending(**fields | {"findings": [Finding(**found) for found in fields["findings"]]})

    def _part(self, store: dist.Store, ending: Ending) -> None:
        if ending.speaker == self._place.rank:
            self._reported.wait()
            store.set("status", str(self._status))
        else:
            self._status = int(store.get("status"))
        store.add("left", 1)
        deadline = time.monotonic() + self._grace
        while self._place.hosts_store and time.monotonic() < deadline:
            if store.add("left", 0) >= ending.listeners:
                break
            time.sleep(_POLL_SECONDS)

    def _without_store(self, cause: str) -> Ending:
        """Each rank then speaks for itself."""
        place, trouble = self._place, self._pulse.trouble
        if trouble and trouble.kind in (findings.USAGE, findings.INTERRUPTED):
            return Ending([trouble], place.rank, 0)
        store = f"the store at {place.address}:{place.port}"
        if place.hosts_store:
            message = f"rank {place.rank} cannot host {store}: {cause}"
            finding = Finding(findings.ERROR, message, [place.rank])
        elif place.agent_hosts_store:
            message = f"rank {place.rank} cannot reach torchrun's host and {store}: {cause}"
            finding = Finding(findings.MISSING_RANK, message)
        else:
            fate = "is dead, frozen or cut off" if self._contacts else "has not joined"
            host, ranks = "rank 0", [0]
            if place.first_on_master is not None:
                host, ranks = f"the first task on {place.address}", []
            message = f"{host} {fate}: rank {place.rank} cannot reach {store}: {cause}"
            finding = Finding(findings.MISSING_RANK, message, ranks)
        return Ending([finding], place.rank, 0)


def _heartbeats(values: list[bytes]) -> dict[int, Heartbeat]:
    beats = {}
    for rank, value in enumerate(values):
        with contextlib.suppress(DamagedError):  # not there yet, or damaged on the way
            fields = unseal(value)
            trouble = fields["trouble"] and Finding(**fields["trouble"])
            beats[rank] = Heartbeat(**fields | {"trouble": trouble})
    return beats
