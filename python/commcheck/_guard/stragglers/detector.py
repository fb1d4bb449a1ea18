"""Rank 0 asks all ranks for their steps now and then, and warns of a straggler.

A hint starts the profilers, and more steps must then bear it out.
"""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Callable, Mapping, Sequence

from commcheck._base import Future, clock, name_ranks, name_some, ranks_by_value, table, timings
from commcheck._guard.compare.shared_state import SharedState
from commcheck._guard.stragglers.profiler import COLLECTOR, LOADER, UNSEEN_WAIT
from commcheck._native.guard import StepClock
from commcheck._protocol import Pace, Question
from commcheck._status import Evidence, findings, lateness, polling

# The chance of a false alarm, and of a needless profile, at the first look at a job of like ranks.
_ALARM, _HINT = 3e-5, 0.03
_FEWEST_PROFILED = 6  # steps
_PATIENCE = 64  # the steps for which a suspicion lasts
_MOST_WARNINGS = 4
_SPREAD = "all over its step: it has more work, or a slower device"


class Detector:
    def __init__(
        self, shared: SharedState, steps: StepClock, own_pace: Callable[[int], Pace]
    ) -> None:
        """`own_pace` gets the round of profiling, as the other ranks do in the question."""
        self.causes: dict[int, str] = {}  # of the ranks that have been named
        self._shared = shared
        self._steps = steps
        self._own_pace = own_pace
        self._started = self._looked_at = clock.now()
        self._looked_at_step = 0
        self._looks = self._warnings = self._rounds = 0
        self._suspected_at_step = 0  # or 0 while nobody is suspected
        self._next_suspicion_at_step = 0
        self._cases: dict[int, _Case] = {}
        self._looking: Future[None] | None = None

    def tick(self) -> None:
        """Never waits. Raises what the last look has raised."""
        if looking := self._looking:
            if not looking.wait(0):
                return
            self._looking = None
            looking.result()
        if self._is_due():
            looking = Future(self._look, deferred=True)
            self._looking = looking if looking.has_thread else None

    def close(self) -> None:
        """A short job gets its last look."""
        if self._looking and not self._looking.wait(timings.answer):
            return
        is_young = self._steps.number <= 4 * _PATIENCE and self._shared.watcher.world_size <= 64
        if (is_young or self._suspected_at_step) and self._steps.number > 2 * lateness.FEWEST_STEPS:
            self._look(closing=True)

    def _is_due(self) -> bool:
        new_steps = self._steps.number - self._looked_at_step
        now = clock.now()
        since = now - self._looked_at
        fewest = 4 if self._suspected_at_step else lateness.FEWEST_STEPS + 2
        if since >= timings.pace_interval:  # with long steps, a look costs nothing
            fewest = 2
        if new_steps < fewest or self._steps.number <= lateness.FEWEST_STEPS:
            return False
        if since < self._shared.watcher.world_size * timings.pace_question_a_rank:
            return False
        if self._suspected_at_step or self._steps.number <= _PATIENCE:
            return True
        if since >= min((now - self._started) / 2, timings.longest_pace_interval):
            return True
        return since >= timings.pace_interval and (bool(self._cases) or self._has_slowed())

    def _has_slowed(self) -> bool:
        lengths = [step[1] for step in self._steps.latest()]
        if len(lengths) < 32:
            return False
        return statistics.median(lengths[-12:]) > 1.08 * statistics.median(lengths[:-12])

    def _look(self, closing: bool = False) -> None:
        self._looked_at, self._looked_at_step = clock.now(), self._steps.number
        paces, hosts = self._ask()
        if not paces and not closing:
            return self._follow(bool(self._cases))
        self._looks += 1
        compared = lateness.compare(paces)
        suspects = {
            rank: evidence
            for rank, evidence in lateness.suspects(compared).items()
            if rank not in self.causes and evidence.chance <= _HINT / len(paces)
        }
        # Each look is one more chance of an accident. Those that follow a hint are hardly new ones.
        alarm = _ALARM / max(len(paces), 1) / max(1, self._looks - 8)
        self._cases = {rank: self._cases.get(rank) or _Case(self._looked_at) for rank in suspects}
        named = {}
        for rank, evidence in suspects.items():
            case = self._cases[rank]
            if self._suspected_at_step:
                peers = [paces[r] for r in compared[rank].peers if r not in suspects]
                case.read_profiles(paces[rank], peers, evidence)
            needed = alarm if evidence.steady else 100 * alarm  # its cause must be known instead
            if evidence.steady and evidence.is_gross:  # the sign test ignores how late it is
                needed *= 20
            if evidence.chance <= needed and (case.place or closing) and case.holds(rank, evidence):
                named[rank] = case.place
        if named:
            self._warn(named, suspects, hosts)
        if not closing:
            self._follow(bool(suspects.keys() - named.keys()))

    def _follow(self, has_suspects: bool) -> None:
        number, since = self._steps.number, self._suspected_at_step
        if since and (number > since + _PATIENCE or not has_suspects):
            self._suspected_at_step = 0
            # What a profile has not borne out must not keep the profilers busy.
            self._next_suspicion_at_step = (
                number + min(4 ** (self._rounds - 1) - 1, 64) * _PATIENCE // 4
            )
            self._ask()
        elif not since and has_suspects and number >= self._next_suspicion_at_step:
            self._suspected_at_step = number
            self._rounds += 1
            self._ask()

    def _ask(self) -> tuple[dict[int, Pace], dict[int, str]]:
        """The pace and the host of each rank. Nothing, unless all have answered."""
        watcher, profile = self._shared.watcher, self._rounds if self._suspected_at_step else 0
        paces, hosts = {0: self._own_pace(profile)}, {0: watcher.who.host}
        if self._shared.trouble:
            return {}, {}
        others, seconds = (
            range(1, watcher.world_size),
            timings.answer * (1 + watcher.world_size / 256),
        )
        statuses = polling.look_for(watcher, others, Question(profile=profile), {}, seconds, True)
        for rank, status in statuses.items():
            if status.who is None or "pace" not in status.answer:
                return {}, {}  # it may be the link between two stages
            paces[rank], hosts[rank] = status.answer["pace"], status.who.host
        return paces, hosts

    def _warn(
        self,
        named: Mapping[int, str],
        suspects: Mapping[int, Evidence],
        hosts: Mapping[int, str],
    ) -> None:
        self.causes.update(named)
        self._warnings += 1
        if self._warnings <= _MOST_WARNINGS:
            findings.warn("straggler", _describe(named, suspects, hosts), named, wait=True)


@dataclasses.dataclass
class _Case:
    """What is known of a rank for as long as each look finds it late."""

    since: float
    place: str = ""  # where it spends more time than its peers do
    is_own_place: bool = False  # whether they spend hardly any there

    def read_profiles(self, pace: Pace, peers: Sequence[Pace], evidence: Evidence) -> None:
        steps, own = pace["profile"]
        profiles = [peer["profile"][1] for peer in peers if peer["profile"][0]]
        is_long = steps * evidence.steps[-1].length >= timings.longest_profile / 2
        enough = _FEWEST_PROFILED if evidence.steady else 4 * _FEWEST_PROFILED
        if evidence.steady and evidence.is_gross:
            enough = 2
        if not (profiles and (steps >= enough or is_long)):
            return
        more = {p: own[p] - statistics.median(each.get(p, 0.0) for each in profiles) for p in own}
        # Samples are noisy in proportion to their number.
        large = [place for place in own if more[place] >= 0.4 * evidence.seconds]
        self.place = max(large, key=lambda each: more[each] ** 2 / own[each], default=_SPREAD)
        if UNSEEN_WAIT in large:
            self.place = UNSEEN_WAIT
        extra = more.get(self.place, 0.0)
        self.is_own_place = extra >= max(evidence.seconds / 2, 0.75 * own.get(self.place, 0.0))

    def holds(self, rank: int, evidence: Evidence) -> bool:
        if self.place == UNSEEN_WAIT:  # it is a victim, in a wait that the guard cannot time
            return False
        if not evidence.steady:
            # Saving and evaluating are late now and then too, and are most often rank 0's.
            often = evidence.late >= len(evidence.steps) * (0.24 if rank == 0 else 0.12)
            return often and self.is_own_place and self.place.startswith((LOADER, COLLECTOR))
        if self.is_own_place or not evidence.may_be_slow_core:
            return True
        lasted = max(clock.now() - self.since, sum(step.length for step in evidence.steps))
        return lasted >= timings.slow_core and evidence.late >= max(40, 0.9 * len(evidence.steps))


def _describe(
    named: Mapping[int, str], suspects: Mapping[int, Evidence], hosts: Mapping[int, str]
) -> str:
    worst = suspects[max(named, key=lambda rank: suspects[rank].share)]
    places = {rank: cause for rank, cause in named.items() if cause}
    is_one = len(named) == 1
    headline = (
        f"{name_ranks(named)} on {name_some(hosts[rank] for rank in sorted(named))} "
        f"{'is a straggler: it keeps' if is_one else 'are stragglers: they keep'} the others "
        f"waiting for {_name_duration(worst.seconds)} a step, {worst.share:.0%} of the job's time"
    )
    lines = [
        f"  Late in {worst.late} of the last {len(worst.steps)} steps. Its own work takes "
        f"{_name_duration(worst.usual + worst.seconds)} a step, and that of its peers "
        f"{_name_duration(worst.usual)}."
    ]
    by_place = ranks_by_value(places)
    if len(by_place) == 1:
        headline += f", {next(iter(by_place))}"
    else:
        lines += table([(ranks, place) for place, ranks in by_place.items()])
    return "\n".join([headline, *lines])


def _name_duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"
