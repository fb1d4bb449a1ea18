"""The guard of one rank, for as long as its default process group lives."""

from __future__ import annotations

import collections
import functools
import math
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from commcheck import _torch
from commcheck._base import (
    CommCheckError,
    Deadline,
    MissingRankError,
    clock,
    on_main_thread,
    settings,
    timings,
)
from commcheck._comm import communicators, usual_warn_after
from commcheck._guard.compare import tally
from commcheck._guard.compare.exchange import HashExchange
from commcheck._guard.compare.shared_state import SharedState
from commcheck._guard.diagnose.coverage import Coverage
from commcheck._guard.diagnose.delivery import FaultDelivery
from commcheck._guard.diagnose.investigator import Investigator
from commcheck._guard.diagnose.monitor import Monitor, Suspicions
from commcheck._guard.diagnose.works import Works, is_cut_off
from commcheck._guard.misuse import ForkedCalls, UnfinishedCalls
from commcheck._guard.model import descriptions
from commcheck._guard.model.descriptions import Description
from commcheck._guard.model.groups import SIMULATED_BACKENDS, Group
from commcheck._guard.model.journal import CallSequence, Journal, Kind
from commcheck._guard.model.sites import Site
from commcheck._guard.replicas import ReplicaWatch
from commcheck._guard.stragglers.timing import StepTiming
from commcheck._native import host
from commcheck._native.guard import Entry, Followed, State
from commcheck._torch.interception import Launch, NewGroup, forget_routes, plain_wait

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Work

    from commcheck._status import Watcher


class RankGuard:
    def __init__(self, watcher: Watcher, epoch: int, started_late: bool) -> None:
        self.rank = watcher.rank
        self.groups: dict[int, Group] = {}  # by the id of the process group
        self.made_at = weakref.WeakKeyDictionary[object, str]()  # the line of each subgroup
        self.journal = Journal()
        self.faults = FaultDelivery(watcher.rank)
        self.works = Works(self.journal, watcher.rank)
        suspicions = self._suspicions = Suspicions()
        self.exchange = HashExchange(watcher, watcher.world_size, suspicions.add)
        shared = self._shared = SharedState(watcher, self.exchange, epoch)
        self.coverage = Coverage(self.journal, shared, started_late)
        self.investigator = Investigator(
            shared, self.journal, self.coverage, self.faults, self.works.waits
        )
        self.timing = StepTiming(shared, self.journal, self.works, self.contained)
        self.monitor = Monitor(
            shared,
            self.journal,
            self.exchange,
            self.investigator,
            self.coverage,
            self.faults,
            self.works,
            suspicions,
            self.timing,
        )
        self.replicas = ReplicaWatch(shared)
        self.unfinished = UnfinishedCalls(
            self.rank, self.journal, self.works.followed, self.exchange.agreed
        )
        self.forks = ForkedCalls(self.rank)
        self._unlaunched: tuple[Entry, Launch] | None = None  # what the main thread is holding
        self._size = watcher.world_size

    def meet_others(self, all_have_arrived: bool) -> None:
        """So that the first call is checked like any other. The guards may also meet later."""
        Deadline(timings.unguarded_ranks).wait(self.exchange.met.wait, 0.05)
        warn_after = settings.read().warn_after or usual_warn_after(math.inf)
        self.monitor.census.due = clock.now() + (0 if all_have_arrived else warn_after)
        if self.exchange.run:
            self.monitor.census.tick()

    def close(self) -> None:
        self.contained(self._last_checks)()
        self.contained(self.monitor.close)()
        self.contained(self.works.close)()
        self.exchange.close()
        self.exchange.release_memory(self.journal.sequences.copy().values())
        self.groups.clear()

    def _last_checks(self) -> None:
        if not self.coverage.off:
            self.unfinished.before_wait()
            self.forks.collect()
            if not self.faults.lasting:  # The ranks have stopped anywhere, and a GPU may be stuck.
                self.replicas.close()
        self.unfinished.calls.clear()

    def contained(self, step: Callable[..., None], *first: Any) -> Callable[..., None]:
        """`step`, but a failure of the guard's own makes it stand down instead of raising."""
        return functools.partial(_contain, self.coverage, step, *first)

    def answer(self, question: dict[str, Any], answer: dict[str, Any]) -> None:
        for key, group in self.groups.copy().items():
            # A rank that was late for that call may never make it.
            if (comm := communicators.get(key)) and isinstance(comm.broken, MissingRankError):
                collectives, _ = group.sequence_for("cpu")
                if not collectives.fault:
                    collectives.unchecked = "a checked call on it has failed"
        self.forks.collect()
        self.investigator.answer(question, answer)
        self.timing.answer(question, answer)

    def open(self, process_group: ProcessGroup) -> Group | None:
        """None for a group that has nothing to compare."""
        if not _torch.is_registered(process_group) or process_group.size() < 2:
            return None
        group = Group(process_group, self.journal)
        if SIMULATED_BACKENDS.intersection(group.backends.values()):
            return None
        freed = self.coverage.retirement.freed
        weakref.finalize(process_group, _drop_group, self.groups, id(process_group), freed)
        return self.groups.setdefault(id(process_group), group)

    def number(
        self, sequence: CallSequence, description: Description, site: Site, state: State
    ) -> Entry:
        """Gives a call its place in the order. Raises if it is known to be at fault."""
        self.faults.check(sequence)
        return self.journal.add(sequence.subject(description, site), 0, state)

    def compare(self, entry: Entry, launch: Launch | None = None) -> None:
        if (held := self._unlaunched) and held[0].key != entry.key and on_main_thread():
            self._release(*held)  # a signal handler is making this call
        if self.exchange.post(entry) or entry.description.flaw:
            self._investigate(entry)

    def hold(self, entry: Entry, launch: Launch | None = None) -> None:
        """Compares a call and waits until it is agreed. The monitor finds out why it is not.

        Without the guard a signal's handler would run after the call. So if one raises, or makes a
        call of its own, the held call goes first, through `launch`.
        """
        entry.held = True
        try:
            self.compare(entry)
            if launch and on_main_thread():
                self._unlaunched = entry, launch
            with self.works.waits.awaiting(entry):
                while self._may_hold(entry) and not self.exchange.agreed(entry, 0.02):
                    self.check(entry)
            self.check(entry)
        except BaseException as error:
            from_handler = not isinstance(error, CommCheckError)
            if launch and from_handler and (work := self._release(entry, launch)):
                plain_wait(work)  # Gloo drops a message whose work is freed
            raise
        finally:
            entry.held = False
            if launch and on_main_thread():
                self._unlaunched = None

    def _release(self, entry: Entry, launch: Launch) -> Work | None:
        self._unlaunched, entry.held = None, False
        return launch()

    def react(self, entry: Entry, findings: int) -> None:
        if self.exchange.react(entry, findings):
            self._investigate(entry)

    def compare_later(self, entry: Entry) -> None:
        """For the backend's own threads, which must neither wait nor raise."""
        if self.exchange.post(entry):
            self._suspicions.add(entry.key, tally.DIFFERS)

    def check(self, entry: Entry, cause: Exception | None = None) -> None:
        if self.faults.latest:
            self.works.abandon()
            self.faults.check(entry.sequence, entry, cause)

    def wait(self, followed: Followed, *limit: Any) -> bool:
        try:
            return self.works.wait(followed, self.check, *limit)
        except RuntimeError as error:
            if followed.entry.error and not isinstance(error, CommCheckError):
                self.contained(self.explain)(followed.entry, error)
            raise

    def explain(self, entry: Entry, error: Exception) -> None:
        """Raises in place of a backend's error, if another rank is the cause."""
        self.works.waits.note_thread(entry)
        self.works.note_error(entry, error)
        if entry.state is not State.CUT_OFF:
            counted = entry.sequence.kind in (Kind.COLLECTIVES, Kind.MESSAGES)
            if counted and not entry.launched and entry.timeout != math.inf:
                self.journal.withdraw(entry)
            return
        known = entry.fault or entry.sequence.calls.fault
        if not known:
            self.investigator.examine(entry)
        entry.settled = True
        if host.is_terminated() and not self.faults.lasting:
            time.sleep(host.LONGEST_DELAY)  # Without the guard, the signal would have ended it.
        if known:
            self.check(entry)
        elif type(error) is RuntimeError:  # The program may be catching a class of torch's.
            self.check(entry, error)

    def explain_wait(self, error: RuntimeError) -> None:
        """For an error from a wait whose work the guard has not followed, or has not seen."""
        if isinstance(error, CommCheckError) or not is_cut_off(error):
            return
        self.works.review()
        calls = [each for each in self.journal.latest(32) if each.sequence.calls is each.sequence]
        failed = [each for each in calls if each.state is State.CUT_OFF]
        unseen = [each for each in calls[-1:] if each.state is State.UNSEEN]
        if entries := unseen or failed[-1:]:
            self.explain(entries[0], error)

    def create_group(self, new: NewGroup, create: Callable[[], Any], site: Site) -> Any:
        # Most groups are named by a count that all ranks keep, and the others by their members.
        counted = new.name.isdecimal() and len(new.name) < 10
        sequence = self.journal.sequence("new_group" if counted else new.name, Kind.NEW_GROUPS, ())
        self.faults.check(sequence)
        sequence.ranks = tuple(new.ranks)
        subject = sequence.subject(descriptions.new_group(new.ranks), site)
        entry = self.journal.add(subject, int(new.name) if counted else 0, State.PENDING)
        entry.timeout = new.timeout
        has_peers = self.rank in new.ranks and len(new.ranks) > 1
        entry.settled = not has_peers
        self.compare(entry)
        if counted:
            self._claim_name(entry, has_peers and new.on_gloo)
        try:
            with self.works.waits.awaiting(entry):
                created = create()
        except Exception as error:
            self.explain(entry, error)
            raise
        entry.state = State.DONE
        if has_peers:
            self.made_at[created[0]] = site.place.partition(" ")[0]
        return created

    def note_checked_call(self, name: str, process_group: Any, site: Site) -> None:
        """Checked calls compare their own arguments, and keep their own deadlines."""
        process_group = _torch.default_group() if process_group is None else process_group
        if group := self.groups.get(id(process_group)) or self.open(process_group):
            sequence, _ = group.sequence_for("cpu")
            if sequence.unchecked:
                return
            description = descriptions.name_only(name, "a checked call")
            entry = self.number(sequence, description, site, State.DONE)
            entry.timeout = math.inf
            self.compare(entry)

    def note_bypass(self, process_group: ProcessGroup, device: str) -> None:
        if group := self.groups.get(id(process_group)) or self.open(process_group):
            group.sequence_for(device)[0].bypassed += 1

    def _claim_name(self, creation: Entry, connects: bool) -> None:
        """Two groups of one name may each agree within, but Gloo mixes their members up."""
        sequence = self.journal.sequence("new_group/rivals", Kind.RIVALS, range(self._size))
        sequence.calls = creation.sequence
        subject = sequence.subject(
            descriptions.claim_to_name(creation.ranks, connects), creation.site
        )
        entry = self.journal.add(subject, creation.number, State.IDLE)
        self.compare(entry)

    def _investigate(self, entry: Entry) -> None:
        self.investigator.suspect(entry)
        self.check(entry)

    def _may_hold(self, entry: Entry) -> bool:
        sequence, shared = entry.sequence, self._shared
        if not entry.held or sequence.hurried or entry.settled:
            return False
        if sequence.kind is Kind.MESSAGES and sequence.collectives.loose_peers & {*entry.ranks}:
            return False
        unchecked = self.coverage.off or sequence.collectives.unchecked or shared.trouble
        return bool(shared.run) and not unchecked and self.exchange.can_agree(entry)


def _contain(coverage: Coverage, step: Callable[..., None], *arguments: Any) -> None:
    try:
        step(*arguments)
    except Exception as error:
        if not coverage.contain(error):
            raise


def _drop_group(groups: dict[int, Group], key: int, freed: collections.deque[str]) -> None:
    """Another group may get its id."""
    forget_routes()
    if group := groups.pop(key, None):
        freed.append(group.name)
