"""Times one case.

Calls run back to back, as in a job, each on buffers of its own. A batch is filled before its
first call and verified after its last, so every result is checked and no check is timed.
"""

import gc
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import commcheck
from commcheck._base import Deadline
from commcheck._cli.bench.latencies import Latencies
from commcheck._cli.bench.measure import memory
from commcheck._cli.bench.measure.calls import CallBuilder, TimedCall
from commcheck._cli.bench.measure.coordinator import Coordinator
from commcheck._cli.bench.measure.progress import RankProgress
from commcheck._cli.bench.measure.workspace import Workspace
from commcheck._cli.bench.options import Workload
from commcheck._cli.bench.plan import CHECKED, MIB, Case

_BATCH_CALLS = 100
_BATCH_CALLS_CPU = 32
_LARGEST_BATCHED_CPU = MIB // 4
_BATCH_BYTES_GPU = 256 * MIB
_FEWEST_BATCH_CALLS_GPU = 6
_SECONDS_A_CASE = 0.1
_FEWEST_CALLS, _MOST_CALLS = 5, 200

_CAUGHT = object()


class Meter:
    def __init__(
        self,
        workload: Workload,
        space: Workspace,
        coordinator: Coordinator,
        progress: RankProgress,
        timeout: float,
    ) -> None:
        self._workload, self._space, self._group = workload, space, space.group
        self._coordinator, self._progress = coordinator, progress
        self._checked_timeout = 2 * timeout + 10  # the watchdog comes first
        self._iterations = itertools.count()
        self.checked_calls_usable = True

    def measure(self, case: Case, variant: str) -> Latencies:
        builder = CallBuilder(self._space, case, variant, self._checked_timeout)
        latencies = Latencies()
        self._run(builder, case, variant, self._workload.warmup_iters, latencies)
        for calls in self._instalments():
            latencies.add_times(self._run(builder, case, variant, calls, latencies))
        return latencies

    def _instalments(self) -> Iterator[int]:
        """Without -n, a case gets a share of time, so that a slow cluster is no slow run."""
        if total := self._workload.iters:
            yield from (min(total - made, _BATCH_CALLS) for made in range(0, total, _BATCH_CALLS))
            return
        share, made, calls = Deadline(_SECONDS_A_CASE), 0, _FEWEST_CALLS
        while calls:
            yield calls
            made += calls
            calls = self._coordinator.consult(None, partial(_calls_left, share, made))

    def _run(
        self, builder: CallBuilder, case: Case, variant: str, calls: int, latencies: Latencies
    ) -> list[float]:
        most = self._batch_calls(case.size_bytes)
        on_stream = self._group.on_gpu and not (
            variant == CHECKED or case.dtype is None or self._workload.blocking
        )
        # Ranks leave a barrier at different times. An untimed first call takes that up.
        untimed = int(on_stream and most > 1)
        times: list[float] = []
        for start in range(0, calls, most - untimed):
            if variant == CHECKED and not self.checked_calls_usable:
                break
            size = min(calls - start + untimed, most)
            self._space.reset(2 * size, case.size_bytes)
            batch = [builder.prepare(next(self._iterations)) for _ in range(size)]
            results, measured = self._time(batch, variant, on_stream)
            times += measured[untimed:]
            for timed, result in zip(batch, results, strict=False):
                if result is _CAUGHT:
                    latencies.caught += 1
                elif self._workload.check:
                    latencies.wrong += timed.count_wrong(result)
        return times

    def _batch_calls(self, size_bytes: int) -> int:
        if self._workload.blocking in (1, 3):
            return 1
        if self._group.on_gpu:
            wanted = max(_BATCH_BYTES_GPU // max(size_bytes, 1), _FEWEST_BATCH_CALLS_GPU)
            fitting = memory.calls_that_fit(size_bytes, self._group.gpu_room)
            return min(wanted, _BATCH_CALLS, fitting)
        # Small calls take a few turns to settle after a barrier; large ones would leave the cache.
        return _BATCH_CALLS_CPU if size_bytes <= _LARGEST_BATCHED_CPU else 1

    def _time(
        self, batch: list[TimedCall], variant: str, on_stream: bool
    ) -> tuple[list[Any], list[float]]:
        """What each call returned, and its microseconds."""
        clock = self._on_stream if on_stream else self._on_host
        times: list[float] = []
        gc.disable()
        try:
            self._group.barrier()
            if variant == CHECKED:  # ranks leave it closer together than the backend's barrier
                commcheck.safe_barrier(timeout=self._checked_timeout)
            results = clock([timed.call for timed in batch], times)
            self._group.barrier()  # verifying must not take a core from a rank still being timed
        finally:
            gc.enable()
        self._progress.advance()
        return results, times

    def _on_host(self, calls: list[Callable[[], Any]], times: list[float]) -> list[Any]:
        results = []
        on_gpu = self._group.on_gpu
        for call in calls:
            start = time.perf_counter()
            try:
                result = call()
            except commcheck.CorruptionError as error:
                result, self.checked_calls_usable = _CAUGHT, error.group_usable
            if on_gpu:
                self._group.synchronize()
            times.append((time.perf_counter() - start) * 1e6)
            results.append(result)
            self._progress.advance()
            if result is _CAUGHT:
                break
        return results

    def _on_stream(self, calls: list[Callable[[], Any]], times: list[float]) -> list[Any]:
        """A call on NCCL only queues work, so events on the stream mark where each one ends."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(len(calls) + 1)]
        events[0].record()
        results = []
        for call, event in zip(calls, events[1:], strict=True):
            results.append(call())
            event.record()
        for before, after in itertools.pairwise(events):
            after.synchronize()
            times.append(before.elapsed_time(after) * 1e3)
            self._progress.advance()
        return results


def _calls_left(share: Deadline, made: int, _: object) -> int:
    fitting = int(made * _SECONDS_A_CASE / share.elapsed)
    calls = min(fitting, 6 * made, _MOST_CALLS) - made
    return calls if calls > made // 4 else 0
