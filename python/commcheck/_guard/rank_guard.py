"""The guard of one rank, for as long as its default process group lives."""

from __future__ import annotations

import logging
import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from commcheck import _torch
from commcheck._errors import CommCheckError
from commcheck._guard import descriptions, tally
from commcheck._guard.absences import Absences
from commcheck._guard.descriptions import Description
from commcheck._guard.exchange import Exchange
from commcheck._guard.faults import Faults, cover_forked_exit
from commcheck._guard.groups import SIMULATED_BACKENDS, Group
from commcheck._guard.inquest import Inquest
from commcheck._guard.journal import Journal, Kind, Stream
from commcheck._guard.monitor import Monitor, Suspicions
from commcheck._guard.sites import Site
from commcheck._guard.works import Works, note_error
from commcheck._native.guard import Entry, Followed, State
from commcheck._torch_dispatch import NewGroup
from commcheck._torch_kernels import forget_routes

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from commcheck._agreement.watcher import Watcher

# Strict mode waits this long for ranks that may have no guard.
_GREETING_WAIT = 5.0

_log = logging.getLogger("commcheck")


class RankGuard:
    def __init__(self, watcher: Watcher, size: int, epoch: int) -> None:
        self.rank = watcher.rank
        self.groups: dict[int, Group] = {}  # by the id of the process group
        self.journal = Journal()
        self.faults = Faults(watcher.rank)
        self.works = Works(self.journal, watcher.rank)
        suspicions = self._suspicions = Suspicions()
        self.exchange = Exchange(watcher, size, suspicions.add)
        self.inquest = Inquest(
            watcher, size, epoch, self.journal, self.exchange, self.faults, self.works.waits
        )
        absences = Absences(watcher, self.exchange)
        self._monitor = Monitor(
            self.journal, self.exchange, self.inquest, absences, self.faults, self.works, suspicions
        )
        self._link = watcher.link
        self._size = size
        self._greeting_wait = _GREETING_WAIT
        cover_forked_exit()

    def close(self) -> None:
        self._monitor.close()
        self.exchange.close()
        self.works.followed.clear()
        self.groups.clear()

    def open(self, process_group: ProcessGroup) -> Group | None:
        """None for a group that has nothing to compare."""
        if not _torch.is_registered(process_group) or process_group.size() < 2:
            return None
        group = Group(process_group, self.journal)
        if SIMULATED_BACKENDS.intersection(group.backends.values()):
            return None
        weakref.finalize(process_group, _drop_group, self.groups, id(process_group))
        return self.groups.setdefault(id(process_group), group)

    def post(
        self, stream: Stream, description: Description, site: Site, hold: bool, state: State
    ) -> Entry:
        """Gives a call its place in the order. Raises if it is known to be at fault."""
        self.faults.check(stream)
        entry = self.journal.add(stream.subject(description, site), 0, state)
        self.compare(entry, hold)
        return entry

    def compare(self, entry: Entry, hold: bool) -> None:
        if hold:
            entry.held = True
        if self.exchange.post(entry) or entry.description.flaw:
            self._investigate(entry)
        if hold:
            self._hold(entry)

    def react(self, entry: Entry, findings: int) -> None:
        if self.exchange.react(entry, findings):
            self._investigate(entry)

    def compare_later(self, entry: Entry) -> None:
        """For the backend's own threads, which must neither wait nor raise."""
        if self.exchange.post(entry):
            self._suspicions.add(entry.key, tally.DIFFERS)

    def check(self, entry: Entry) -> None:
        if self.faults.latest:
            self.works.abandon()
            self.faults.check(entry.stream, entry)

    def wait(self, followed: Followed, *limit: Any) -> bool:
        try:
            return self.works.wait(followed, self.check, *limit)
        except RuntimeError as error:
            if followed.entry.error and not isinstance(error, CommCheckError):
                self.explain(followed.entry, error)
            raise

    def explain(self, entry: Entry, error: Exception) -> None:
        """Raises in place of a backend's error, if another rank is the cause."""
        note_error(entry, error, self.journal)
        if entry.state is State.CUT_OFF:
            if not entry.fault:
                self.inquest.examine(entry)
            entry.settled = True
            self.check(entry)

    def create_group(self, new: NewGroup, create: Callable[[], Any], site: Site) -> Any:
        # Most groups are named by a count that all ranks keep, and the others by their members.
        counted = new.name.isdecimal() and len(new.name) < 10
        stream = self.journal.stream("new_group" if counted else new.name, Kind.NEW_GROUPS, ())
        self.faults.check(stream)
        stream.ranks = tuple(new.ranks)
        subject = stream.subject(descriptions.new_group(new.ranks), site)
        entry = self.journal.add(subject, int(new.name) if counted else 0, State.PENDING)
        entry.timeout = new.timeout
        has_peers = self.rank in new.ranks and len(new.ranks) > 1
        entry.settled = not has_peers
        self.compare(entry, hold=False)
        if counted:
            self._claim_name(entry, has_peers and new.on_gloo)
        try:
            with self.works.waits.awaiting(entry):
                created = create()
        except Exception as error:
            self.explain(entry, error)
            raise
        entry.state = State.DONE
        return created

    def note_checked_call(self, name: str, process_group: Any, site: Site) -> None:
        """Checked calls compare their own arguments, and keep their own deadlines."""
        process_group = _torch.default_group() if process_group is None else process_group
        if group := self.groups.get(id(process_group)) or self.open(process_group):
            stream, _ = group.lane("cpu")
            self.faults.check(stream)
            subject = stream.subject(descriptions.name_only(name, "a checked call"), site)
            entry = self.journal.add(subject, 0, State.DONE)
            entry.timeout = math.inf
            self.compare(entry, hold=False)

    def _claim_name(self, creation: Entry, connects: bool) -> None:
        """Two groups of one name may each agree within, but Gloo mixes their members up."""
        stream = self.journal.stream("new_group/rivals", Kind.RIVALS, range(self._size))
        stream.calls = creation.stream
        subject = stream.subject(
            descriptions.claim_to_name(creation.ranks, connects), creation.site
        )
        entry = self.journal.add(subject, creation.number, State.IDLE)
        self.compare(entry, hold=False)

    def _investigate(self, entry: Entry) -> None:
        self.inquest.suspect(entry)
        self.check(entry)

    def _hold(self, entry: Entry) -> None:
        """The monitor finds out why a call is not agreed, and keeps its deadline."""
        stream = entry.stream
        try:
            with self.works.waits.awaiting(entry):
                while entry.held and stream.may_hold and not stream.hurried:
                    if not self.exchange.can_agree(entry) or self.exchange.agreed(entry, 0.02):
                        break
                    if entry.settled or self._link.lost or not self._expects_guards():
                        break
                    self.check(entry)
            self.check(entry)
        finally:
            entry.held = False

    def _expects_guards(self) -> bool:
        if self.exchange.run:
            return True
        if self._greeting_wait > 0:
            self._greeting_wait -= 0.02
            if self._greeting_wait <= 0:
                _log.warning(
                    "commcheck guard: rank %d is not strict until every rank has started the guard",
                    self.rank,
                )
        return self._greeting_wait > 0


def _drop_group(groups: dict[int, Group], key: int) -> None:
    """Another group may get its id."""
    forget_routes()
    groups.pop(key, None)
