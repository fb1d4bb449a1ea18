"""Asks the ranks for their records of a call, judges them, and tells all of a fault.

Every error of the guard comes from here, and so from full records of the current run.
"""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from commcheck import _clock
from commcheck._agreement import inquiry
from commcheck._agreement.record import seal, unseal
from commcheck._agreement.store import StoreLost
from commcheck._agreement.verdict import MISMATCH, MISSING, Verdict
from commcheck._guard import deadlocks, findings
from commcheck._guard.deadlocks import Block, Waits, Witness
from commcheck._guard.faults import Fault, Faults, unpack_fault
from commcheck._guard.hearing import Hearing
from commcheck._guard.journal import Journal, Kind, record, title
from commcheck._native.guard import Entry, State
from commcheck._wording import group_ranks, message

if TYPE_CHECKING:
    from commcheck._agreement.watcher import Watcher
    from commcheck._guard.exchange import Exchange

# For ranks that have yet to come to a faulty call: without them the minority cannot be named.
_STRAGGLERS = 2.0
_STRAGGLERS_OF_HELD = 5.0

_log = logging.getLogger("commcheck")


class Inquest:
    def __init__(
        self,
        watcher: Watcher,
        size: int,
        epoch: int,
        journal: Journal,
        exchange: Exchange,
        faults: Faults,
        waits: Waits,
    ) -> None:
        """`epoch` counts the default groups that this process has had."""
        self.loose_receiver = False  # whether this rank has received a message without a record
        self._watcher = watcher
        self._size = size
        self._epoch = epoch
        self._journal = journal
        self._exchange = exchange
        self._faults = faults
        self._waits = waits

    def answer(self, question: dict[str, Any]) -> dict[str, Any]:
        """The watcher's part in another rank's inquest."""
        asked = question.get("guard")
        if question and asked is None:
            return {}
        if asked and self._of_this_run(asked) and (fault := unpack_fault(asked.get("fault"))):
            self._adopt(fault)
        return {"guard": self._account(*((asked["stream"], asked["number"]) if asked else ()))}

    def suspect(self, entry: Entry) -> None:
        """Looks into a call whose marks differ. One rank does so for all, if it can."""
        if self._exchange.run and not self.claim(f"{entry.key}/inquest", 0)[0]:
            give_up = _clock.now() + self._patience_for(entry) + 2 * inquiry.PATIENCE
            while _clock.now() < give_up and not self._is_judged(entry):
                time.sleep(0.005)
        if self._is_judged(entry):
            return
        if self._watcher.link.lost and not entry.description.flaw:
            headline = (
                f"{title(entry)}: the ranks on the host of rank {self._watcher.rank} disagree"
            )
            own = (
                f"  rank {self._watcher.rank}  {findings.show(record(entry))} at {entry.site.text}"
            )
            lines = [
                own,
                f"  The others cannot be asked without the store: {self._watcher.link.lost}",
            ]
            if entry.stream.kind is not Kind.NEW_GROUPS:
                self._announce(entry, Verdict(MISMATCH, (), (), message(headline, lines)), ())
        else:
            self.examine(entry)

    def examine(self, entry: Entry, overdue: bool = False, patience: float = 1.0) -> Hearing:
        """Notes any fault in the call or those just before it. Settles a call that has none."""
        hearing = self._hear(entry, patience)
        if self._is_judged(entry) or self._find_disagreement(hearing):
            return hearing
        absent = hearing.holding_up()
        if entry.state is State.CUT_OFF and self._watcher.link.lost:
            lost, watcher = self._watcher.link.lost, self._watcher
            self._announce(
                entry, inquiry.report_store_loss(title(entry), watcher, entry.ranks, lost), ()
            )
        elif entry.held and entry.stream.kind is Kind.MESSAGES and self._is_loose(hearing, absent):
            entry.stream.may_hold = False
        elif absent and (overdue or entry.state is State.CUT_OFF or hearing.gone().keys() & absent):
            present = (hearing.accounts.keys() & entry.ranks) - {*absent}
            self._announce(entry, hearing.with_history(hearing.report(absent)), present)
        elif not hearing.missing:
            entry.settled = True
        elif entry.held and len(hearing.blocked()) == len(hearing.missing):
            # They may be waiting for what follows this call. Those that are here agree on it.
            if entry.stream.kind is Kind.COLLECTIVES and not deadlocks.is_symmetric(entry):
                entry.held = False
        return hearing

    def search_for_deadlock(self) -> bool:
        """Returns whether this rank is stuck, and so could search."""
        rank, block = self._watcher.rank, self._waits.block()
        if block is None or self._faults.undelivered:
            return False
        found = deadlocks.find(rank, block, self._hear_blocked)
        entry = self._journal.find(self._journal.streams[block.stream].base + block.number)
        if found and entry and not self._is_judged(entry):
            verdict, blocks = found
            self._faults.log(Fault(verdict, *block.call, False))
            for call, ranks in group_ranks({r: each.call for r, each in blocks.items()}).items():
                self._ask(*call, ranks, fault=Fault(verdict, *call, False).pack())
            self._faults.note(Fault(verdict, *block.call, False), entry.stream, entry)
        return True

    def warn_of_crossing(self, entry: Entry) -> None:
        hearing, give_up = self._hear(entry), _clock.now() + _STRAGGLERS / 2
        while hearing.missing and _clock.now() < give_up:
            time.sleep(0.02)
            hearing = self._hear(entry)
        before, after = (hearing.records.get(entry.number - back, {}) for back in (1, 0))
        if text := findings.crossing(entry.stream.where, before, after):
            _log.warning("commcheck guard: warning: %s", text)

    def claim(self, duty: str, seen: int) -> tuple[bool, int]:
        """Whether no other rank has taken a turn since turn `seen`, and the latest turn."""
        key = f"guard/{self._exchange.run}/{duty}"

        def take_turn(store: Any) -> tuple[bool, int]:
            if (turn := store.add(key, 0)) != seen:
                return False, turn
            turn = store.add(key, 1)
            return turn == seen + 1, turn

        try:
            return self._watcher.link.run(take_turn)
        except StoreLost:
            return True, seen

    def _find_disagreement(self, hearing: Hearing) -> bool:
        stream, rank = hearing.entry.stream, self._watcher.rank
        for number, records in sorted(hearing.records.items()):
            entry = self._journal.find(stream.base + number)
            if entry is None or entry.fault:
                continue
            if findings.judge(stream.kind, stream.where, {**records, rank: record(entry)}):
                return self._conclude(entry)
        return False

    def _conclude(self, entry: Entry) -> bool:
        stream = entry.stream
        give_up = _clock.now() + self._patience_for(entry)
        while True:
            hearing = self._hear(entry)
            records = hearing.records.get(entry.number, {})
            awaited = set(self._witnesses(entry)) - records.keys() - hearing.gone().keys()
            if self._is_judged(entry):
                return True
            if not awaited or _clock.now() > give_up or self._watcher.link.lost:
                break
            time.sleep(0.02)
        verdict = findings.judge(stream.kind, stream.where, records)
        if verdict is not None:
            usable = all(rank in records and records[rank]["held"] for rank in entry.ranks)
            self._announce(entry, hearing.with_history(verdict), hearing.accounts, usable)
        return verdict is not None

    def _announce(
        self, entry: Entry, verdict: Verdict, audience: Iterable[int], usable: bool = False
    ) -> None:
        own = fault = Fault(verdict, entry.stream.name, entry.number, usable)
        if self._exchange.run:  # the first proposal stands, so that all ranks raise the same
            key = f"guard/{self._exchange.run}/{entry.key}/fault"
            with contextlib.suppress(StoreLost):
                line = self._watcher.link.run(
                    lambda store: store.propose(key, seal(own.pack(), key))
                )
                fault = unpack_fault(unseal(line, key)) or own
        # The launcher ends the others as soon as one rank raises, so the log comes first.
        if fault.verdict.message == verdict.message:
            self._faults.log(fault)
        self._ask(entry.stream.name, entry.number, audience, fault=fault.pack())
        self._faults.note(fault, entry.stream, entry)

    def _account(self, stream: str | None = None, number: int = 0) -> dict[str, Any]:
        block = self._waits.block()  # before the counts: a rank that is blocked adds no call
        latest = self._faults.latest
        facts = {"block": block, "fault": latest and latest.pack(), "loose": self.loose_receiver}
        return self._journal.account(stream, number) | facts | self._credentials()

    def _hear(self, entry: Entry, patience: float = inquiry.PATIENCE) -> Hearing:
        call = entry.stream.name, entry.number
        sightings = self._ask(*call, self._witnesses(entry), patience)
        accounts = {self._watcher.rank: self._account(*call)}
        for rank, sighting in sightings.items():
            account = sighting.answer.get("guard")
            if account and self._of_this_run(account) and self._is_current(sighting):
                accounts[rank] = account
                fault = unpack_fault(account["fault"])
                if fault and self._concerns(fault, entry):
                    self._adopt(fault)
            elif sighting.answer.get("guard") or not self._is_current(sighting):
                sightings[rank] = inquiry.Sighting()
        return Hearing(entry, sightings, accounts)

    def _hear_blocked(self, block: Block) -> dict[int, Witness]:
        sightings = self._ask(*block.call, block.needs)
        accounts = {r: each.answer.get("guard") for r, each in sightings.items() if each.answered}
        if self._watcher.rank in block.needs:
            accounts[self._watcher.rank] = self._account(*block.call)
        return {
            rank: Witness(
                Block(*each["block"]),
                each["counts"].get(block.stream, 0) < block.number,
                each["recent"],
            )
            for rank, each in accounts.items()
            if each and self._of_this_run(each) and each["block"] and not each["loose"]
        }

    def _ask(
        self,
        stream: str,
        number: int,
        ranks: Iterable[int],
        patience: float = inquiry.PATIENCE,
        **news: object,
    ) -> dict[int, inquiry.Sighting]:
        asked = {"stream": stream, "number": number, **self._credentials(), **news}
        question = {"group": "", "closed": "", "guard": asked}
        others = [rank for rank in ranks if rank != self._watcher.rank]
        met = bool(self._exchange.run)
        return (
            inquiry.look_for(self._watcher, others, question, {}, patience, met) if others else {}
        )

    def _adopt(self, fault: Fault) -> None:
        if stream := self._journal.streams.get(fault.stream):
            self._faults.note(fault, stream, self._journal.find(stream.base + fault.number))

    def _concerns(self, fault: Fault, entry: Entry) -> bool:
        """Whether another rank's fault explains this call. That rank may have left over it."""
        if fault.usable:
            return (fault.stream, fault.number) == (entry.stream.name, entry.number)
        if fault.verdict.kind == MISSING and entry.state is State.DONE:
            return False
        return fault.stream == entry.stream.name or entry.state is State.CUT_OFF

    def _is_judged(self, entry: Entry) -> bool:
        return bool(entry.fault or entry.stream.calls.fault or self._faults.undelivered)

    def _is_loose(self, hearing: Hearing, absent: list[int]) -> bool:
        return any(hearing.accounts.get(rank, {}).get("loose") for rank in absent)

    def _witnesses(self, entry: Entry) -> Iterable[int]:
        return range(self._size) if entry.stream.name == "new_group" else entry.ranks

    def _patience_for(self, entry: Entry) -> float:
        return _STRAGGLERS_OF_HELD if entry.held else _STRAGGLERS

    def _credentials(self) -> dict[str, Any]:
        return {"run": self._exchange.run, "epoch": self._epoch}

    def _of_this_run(self, credentials: dict[str, Any]) -> bool:
        if self._exchange.run and credentials["run"]:
            return bool(credentials["run"] == self._exchange.run)
        return bool(credentials["epoch"] == self._epoch)

    def _is_current(self, sighting: inquiry.Sighting) -> bool:
        """Before the ranks have met, another machine's last words may be from an earlier run."""
        if sighting.answered or self._exchange.run or sighting.who is None:
            return True
        return sighting.who.machine == self._watcher.who.machine
