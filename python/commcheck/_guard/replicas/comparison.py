"""Compares samples through the job's store. No rank waits: the last to come judges for all.

The first rank's checksums stand as the reference, so each knows where it first differed. All add
a short note.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import zlib
from collections.abc import Callable

from commcheck._base import Deadline, Future, timings
from commcheck._guard.compare.shared_state import SharedState
from commcheck._guard.replicas.drift import Onset, ReplicaNote, judge_replicas
from commcheck._guard.replicas.replica import Sample
from commcheck._protocol import seal, unseal
from commcheck._status import findings
from commcheck._store import Connection, StoreLost, publish_once

_MOST_QUEUED = 256


class Comparisons:
    def __init__(self, shared: SharedState, contain: Callable[[Exception], None]) -> None:
        self.on_gpu: collections.deque[Sample] = collections.deque(maxlen=_MOST_QUEUED)
        self._shared, self._contain = shared, contain
        self._ready: collections.deque[tuple[Sample, list[int]]] = collections.deque(
            maxlen=_MOST_QUEUED
        )
        self._in_order = threading.Lock()
        self._sending: Future[None] | None = None
        self._last = ""  # the name of the last comparison

    def add(self, sample: Sample | None) -> None:
        """It is sent by `send`."""
        if sample is not None:
            self.on_gpu.append(sample)

    def send(self) -> bool:
        """Returns whether all checksums were ready."""
        with contextlib.suppress(IndexError):  # another thread was first
            while self.on_gpu:
                sample = self.on_gpu[0]
                if (values := sample.checksums.result() if sample.checksums else []) is None:
                    break
                if self.on_gpu.popleft() is sample:
                    self._ready.append((sample, values))
        if self._ready:
            self._sending = Future(self._post_all, deferred=True)
        return not self.on_gpu

    def close(self) -> None:
        Deadline(timings.last_checksums).poll(self.send)
        if self._sending is None or not self._sending.wait(timings.store_request):
            return
        if self._last and self._shared.watcher.hosts_store():  # The others need it for theirs.
            with contextlib.suppress(StoreLost):
                Deadline(timings.last_hashes).poll(
                    lambda: not self._shared.request(self._last, Connection.has)
                )

    def _post_all(self) -> None:
        try:
            with self._in_order, contextlib.suppress(StoreLost):
                while self._ready:
                    self._compare(*self._ready.popleft())
        except Exception as error:
            self._contain(error)

    def _compare(self, sample: Sample, values: list[int]) -> None:
        replica = sample.replica
        if not self._shared.run:
            return
        name = self._last = f"replicas/{replica.key}/{sample.moment or 'end'}"
        values, probes = values[: len(replica.names)], values[len(replica.names) :]
        values = values if probes[::2] == probes[1::2] else []
        notes = self._shared.request(name, functools.partial(self._post, sample, values))
        found = notes and judge_replicas(replica.title, notes, at_end=not sample.moment)
        if found and self._shared.is_first(f"replicas/{replica.key}"):
            # A mesh has a set of replicas for each shard.
            findings.warn("replicas_differ", *found, topic=replica.key.partition("/")[0])

    def _post(
        self, sample: Sample, values: list[int], store: Connection, key: str
    ) -> list[ReplicaNote]:
        """All notes, if this was the last."""
        replica, digest = sample.replica, ""
        if values and (reference := publish_once(store, f"{key}/reference", values)):
            digest = f"{zlib.crc32(ascii(values).encode()):08x}"
            pairs = enumerate(zip(values, reference, strict=False))
            first = next((at for at, (own, other) in pairs if own != other), None)
            if first is None:
                replica.last_equal = sample.steps
            elif replica.onset is None:
                name = list(replica.names.values())[first]
                replica.onset = Onset(sample.steps, first, name, replica.last_equal)
        rank = self._shared.watcher.rank
        note = ReplicaNote(
            rank, sample.steps, digest, sample.progress, sample.source, replica.onset
        )
        store.append(f"{key}/notes", seal(note, key))
        if store.add(key, 1) != len(replica.ranks):
            return []
        lines = store.peek(f"{key}/notes").split(b"\n")
        for each in (f"{key}/reference", f"{key}/notes", key):
            store.delete(each)
        return [ReplicaNote(*note) for line in lines if line and (note := unseal(line, key))]
