"""Asks the ranks for their records of a call, judges them, and tells all of a fault.

Every error of the guard comes from here, and so from full records of the current run.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from commcheck._base import DEAD, Deadline, message, ranks_by_value, timings
from commcheck._guard.compare import mismatches
from commcheck._guard.compare.crossings import find_crossing
from commcheck._guard.compare.shared_state import SharedState
from commcheck._guard.diagnose.call_snapshot import CallSnapshot, with_history
from commcheck._guard.diagnose.coverage import Coverage
from commcheck._guard.diagnose.delivery import FaultDelivery
from commcheck._guard.diagnose.waits import Waits, is_symmetric
from commcheck._guard.model.fault import GroupFault, unpack_fault
from commcheck._guard.model.journal import (
    CallSequence,
    Journal,
    Kind,
    base_of,
    is_withdrawn,
    record,
    title,
)
from commcheck._native import host
from commcheck._native.guard import Entry, State
from commcheck._protocol import MISMATCH, MISSING, TIE, Question, Verdict
from commcheck._status import (
    TERMINATED,
    Diagnosis,
    RankStatus,
    error_output,
    findings,
    first_rank,
    polling,
    report_store_loss,
    write_deadlock,
)
from commcheck._store import Connection, StoreLost, publish_once


class Investigator:
    def __init__(
        self,
        shared: SharedState,
        journal: Journal,
        coverage: Coverage,
        faults: FaultDelivery,
        waits: Waits,
    ) -> None:
        self._shared = shared
        self._watcher = shared.watcher
        self._journal = journal
        self._coverage = coverage
        self._faults = faults
        self._waits = waits

    def answer(self, question: dict[str, Any], answer: dict[str, Any]) -> None:
        """The guard's part in the watcher's answer. An empty question asks for last words."""
        asked = question.get("guard")
        if asked and self._of_this_run(asked) and (fault := unpack_fault(asked.get("fault"))):
            self._adopt(fault)
        numbering = f"guard {self._shared.run or self._shared.epoch}"
        # Before the counts: a rank that is blocked adds no call.
        wait = self._waits.describe(
            numbering, self._coverage.has_exact_counts(), self._shared.posted
        )
        call = (asked["sequence"], asked["number"]) if asked else ("",) if question else ()
        account = answer["guard"] = self._account(*call)
        if self._coverage.off:
            return
        answer["counts"][numbering] = {
            name: sys.maxsize if sequence.collectives.unchecked else sequence.count
            for name, sequence in self._journal.sequences.copy().items()
        }
        if wait and not answer["wait"]:
            answer["wait"] = wait.pack()
        if account["finished"] and (asked or not question.get("group") or not answer["last"]):
            answer["last"] = account["finished"]

    def suspect(self, entry: Entry) -> None:
        """Looks into a call whose hashes differ. One rank does so for all, if it can."""
        if self._shared.run and not self._shared.take_turn(f"{entry.key}/investigation", 0)[0]:
            deadline = Deadline(self._patience_for(entry) + 2 * timings.answer)
            deadline.poll(lambda: self._is_judged(entry))
        if self._is_judged(entry):
            return
        if not self._shared.trouble or entry.description.flaw:
            self.examine(entry)
        if (trouble := self._shared.trouble) and not self._is_judged(entry):
            rank = self._watcher.rank
            headline = f"{title(entry)}: the ranks on the host of rank {rank} disagree"
            lines = [
                f"  rank {rank}  {mismatches.show(record(entry))} at {entry.site.text}",
                f"  The others cannot be asked without the store: {trouble}",
            ]
            if entry.sequence.kind is not Kind.NEW_GROUPS and self._coverage.has_exact_counts():
                self._announce(entry, Verdict(MISMATCH, (), (), message(headline, lines)), ())

    def examine(
        self, entry: Entry, overdue: bool = False, patience: float | None = None
    ) -> CallSnapshot:
        """Notes any fault in the call or those just before it. Settles a call that has none.

        It is `overdue` once the guard is to raise on its own clock.
        """
        snapshot = self.take_snapshot(entry, patience)
        if self._is_judged(entry) or self._find_disagreement(snapshot):
            return snapshot
        absent = self._at_fault(snapshot, overdue)
        if absent and not overdue and self._waits.is_unheeded(entry):
            entry.settled = True
        elif absent:
            present = ((snapshot.accounts.keys() & entry.ranks) | snapshot.slow) - {*absent}
            verdict = snapshot.with_history(snapshot.report(absent))
            self._announce(entry, verdict, present, quiet=self._may_be_expected(snapshot, absent))
        elif entry.state is State.CUT_OFF and (trouble := self._shared.trouble):
            verdict = report_store_loss(title(entry), self._watcher, entry.ranks, trouble)
            self._announce(entry, verdict, (), quiet=self._may_be_expected(snapshot, verdict.ranks))
        elif not snapshot.missing:
            if not snapshot.slow:  # whose records are yet to be compared
                entry.settled = True
        elif entry.held and entry.sequence.kind is Kind.MESSAGES and snapshot.has_loose_receiver():
            entry.sequence.collectives.loose_peers.update(snapshot.missing)
        elif entry.held and self._may_finish_without(snapshot):
            entry.held = False
        return snapshot

    def announce_deadlock(self, snapshot: CallSnapshot, diagnosis: Diagnosis) -> None:
        """Of one that is certain, and that this rank is part of."""
        entry, waits = snapshot.entry, diagnosis.deadlock
        accounts = {rank: snapshot.chain[rank].answer["guard"] for rank in waits}
        verdict = with_history(write_deadlock(diagnosis, snapshot.chain), accounts)
        calls = ranks_by_value({rank: wait.call[1:] for rank, wait in waits.items()})
        own = GroupFault(verdict, entry.sequence.name, entry.number, False)
        verdict = self._propose("deadlock/{}/{}".format(*min(calls)), own).verdict
        for call, ranks in calls.items():
            self._ask(*call, ranks, fault=GroupFault(verdict, *call, False).pack())
        self._adopt(GroupFault(verdict, *waits[self._watcher.rank].call[1:], False))

    def warn_of_crossing(self, entry: Entry) -> None:
        if len(entry.ranks) > 8 and not self._shared.take_turn(f"{entry.key}/crossing", 0)[0]:
            return
        for _ in Deadline(timings.stragglers / 2).attempts(0.02):
            if not (snapshot := self.take_snapshot(entry)).missing:
                break
        before, after = (snapshot.records.get(entry.number - back, {}) for back in (1, 0))
        used = {rank: set(each["labels"]) for rank, each in snapshot.accounts.items()}
        found = find_crossing(entry.sequence.where, before, after, used)
        if found and not self._is_judged(entry):
            findings.warn("crossed_calls", *found, wait=True)

    def take_snapshot(self, entry: Entry, patience: float | None = None) -> CallSnapshot:
        call = entry.sequence.name, entry.number
        statuses = self._ask(*call, self._members(entry), patience)
        accounts = {self._watcher.rank: self._account(*call)}
        for rank, status in statuses.items():
            account = status.answer.get("guard")
            if account and self._of_this_run(account) and self._is_current(status):
                accounts[rank] = account
                fault = unpack_fault(account["fault"])
                made = account["count"].get(call[0], 0) >= entry.number
                # A rank that has left over a fault is not the cause of what follows.
                cut_off = entry.state is State.CUT_OFF or (
                    status.is_gone and not made and entry.state in (State.PENDING, State.UNSEEN)
                )
                if fault and self._concerns(fault, entry, cut_off and not account["has_gone_on"]):
                    self._adopt(fault, entry if cut_off else None)
            elif account or not self._is_current(status):
                statuses[rank] = RankStatus()
        if not all(status.answer for status in statuses.values()):
            self._shared.probe()
        if self._coverage.stand_down_if_apart(entry.sequence.collectives, accounts):
            entry.settled = True
        if entry.sequence.kind is Kind.DIGESTS and self._coverage.lacks_digests(entry, accounts):
            entry.settled = True
        return CallSnapshot(self._shared, entry, statuses, accounts)

    def _at_fault(self, snapshot: CallSnapshot, overdue: bool) -> list[int]:
        """The missing ranks whose absence is an error by now."""
        entry, statuses = snapshot.entry, snapshot.statuses
        if entry.sequence.kind is Kind.DIGESTS:  # the call itself has finished
            return []
        if entry.state is State.CUT_OFF and not self._shared.trouble:
            absent = snapshot.holding_up()
        elif entry.state is State.DONE or entry.state is State.IDLE:
            absent = []
        else:
            absent = snapshot.departed()
        if not absent and entry.held and is_symmetric(entry):  # none can have finished it
            absent = [rank for rank in snapshot.missing if statuses[rank].state == DEAD]
        if not absent and overdue and not self._shared.trouble:
            absent = snapshot.holding_up()
        if host.is_terminated():  # The whole job may be being cancelled.
            absent = [
                r for r in absent if statuses[r].is_gone and statuses[r].exit_reason != TERMINATED
            ]
        return absent

    def _may_finish_without(self, snapshot: CallSnapshot) -> bool:
        """Whether to launch a held call: the missing ranks may be waiting for what follows it."""
        entry = snapshot.entry
        blocks_anyway = is_symmetric(entry) and entry.sequence.collectives.backend == "gloo"
        if entry.sequence.kind is not Kind.COLLECTIVES or blocks_anyway:
            return False
        return {*snapshot.are_waiting(), *snapshot.gone} >= {*snapshot.missing}

    def _may_be_expected(self, snapshot: CallSnapshot, absent: Collection[int]) -> bool:
        """A thread that listens for messages learns of its peer's end through an error."""
        is_listener = snapshot.entry.key in self._waits.on_other_threads.copy()
        exit_reasons = {snapshot.statuses[rank].exit_reason for rank in absent}
        return is_listener and exit_reasons <= {"exited", "destroyed its process group"}

    def _find_disagreement(self, snapshot: CallSnapshot) -> bool:
        sequence, rank = snapshot.entry.sequence, self._watcher.rank
        for number, records in sorted(snapshot.records.items()):
            entry = self._journal.find(sequence.base + number)
            if entry is None or entry.fault or is_withdrawn(entry):
                continue
            if mismatches.judge(sequence.kind, sequence.where, {**records, rank: record(entry)}):
                return self._conclude(entry)
        return False

    def _conclude(self, entry: Entry) -> bool:
        sequence = entry.sequence
        for _ in Deadline(self._patience_for(entry)).attempts(0.02):
            snapshot = self.take_snapshot(entry)
            records = snapshot.records.get(entry.number, {})
            awaited = set(self._members(entry)) - records.keys() - snapshot.gone
            if self._is_judged(entry):
                return True
            if not awaited or self._shared.trouble:
                break
        verdict = mismatches.judge(sequence.kind, sequence.where, records)
        if verdict is not None:
            if awaited and TIE in verdict.message:  # those that have not come would decide it
                verdict = verdict._replace(ranks=sorted(records))
            usable = all(rank in records and records[rank]["held"] for rank in entry.ranks)
            self._announce(entry, snapshot.with_history(verdict), snapshot.accounts, usable)
        return verdict is not None

    def _announce(
        self,
        entry: Entry,
        verdict: Verdict,
        recipients: Iterable[int],
        usable: bool = False,
        quiet: bool = False,
    ) -> None:
        own = GroupFault(verdict, entry.sequence.name, entry.number, usable)
        fault = self._propose(f"{entry.key}/fault", own, quiet)
        self._ask(entry.sequence.name, entry.number, recipients, fault=fault.pack())
        self._note(fault, entry.sequence, entry)

    def _propose(self, name: str, own: GroupFault, quiet: bool = False) -> GroupFault:
        """The first proposal stands, so that all ranks raise the same. Its author logs it."""

        def propose(store: Connection, key: str) -> Any:
            return publish_once(store, key, [own.pack(), self._watcher.rank])

        packed, author = own.pack(), self._watcher.rank
        if self._shared.run:
            with contextlib.suppress(StoreLost):
                packed, author = self._shared.request(name, propose) or (packed, author)
        fault = unpack_fault(packed) or own
        # The launcher ends the others as soon as one rank raises, so the log comes first.
        if quiet:
            self._faults.expected = fault.verdict.message
        elif author != self._watcher.rank:
            error_output.note_shown(fault.verdict.message)
        else:
            text = self._faults.log(fault)
            if not self._shared.trouble:
                first_rank.forward(self._watcher, text, on_stderr=True)
        return fault

    def _account(self, name: str | None = None, number: int = 0) -> dict[str, Any]:
        sequences = self._journal.sequences.copy()
        names = name, name and name.removesuffix("/digests")
        count = {each: s.count for each, s in sequences.items() if name is None or each in names}
        calls = [e.started for e in self._journal.latest(8) if e.sequence.calls is e.sequence]
        fault, has_gone_on = self._faults.tell(name or "", max(calls, default=0.0))
        posted = self._shared.posted(base_of(name) + number) if name else {}
        facts = {
            "count": count,
            "fault": fault and fault.pack(),
            "has_gone_on": has_gone_on,
            "posted": list(posted.items()),
            **self._run_id(),
        }
        return self._journal.account(name, number) | self._coverage.account() | facts

    def _ask(
        self,
        sequence: str,
        number: int,
        ranks: Iterable[int],
        patience: float | None = None,
        **news: object,
    ) -> dict[int, RankStatus]:
        question = Question(
            guard={"sequence": sequence, "number": number, **self._run_id(), **news}
        )
        others = [rank for rank in ranks if rank != self._watcher.rank]
        patience = 0.0 if self._shared.trouble else patience or timings.answer
        return polling.look_for(
            self._watcher, others, question, {}, patience, bool(self._shared.run)
        )

    def _adopt(self, fault: GroupFault, explained: Entry | None = None) -> None:
        if fault.verdict.message != self._faults.expected:
            error_output.note_shown(fault.verdict.message)  # by its author
        if sequence := self._journal.sequences.get(fault.sequence):
            self._note(fault, sequence, self._journal.find(sequence.base + fault.number))
        if explained:
            self._note(fault, explained.sequence, explained)

    def _note(self, fault: GroupFault, sequence: CallSequence, entry: Entry | None) -> None:
        if entry and not entry.fault and fault.verdict.kind == MISSING:
            self._waits.note_failure(entry)
        self._faults.note(fault, sequence, entry)

    def _concerns(self, fault: GroupFault, entry: Entry, cut_off: bool) -> bool:
        """Whether another rank's fault explains this call."""
        if fault.usable:
            return (fault.sequence, fault.number) == (entry.sequence.name, entry.number)
        if fault.verdict.kind == MISSING and entry.state is State.DONE:
            return False
        return fault.sequence == entry.sequence.name or cut_off

    def _is_judged(self, entry: Entry) -> bool:
        unchecked = self._coverage.off or entry.sequence.collectives.unchecked
        return bool(
            entry.fault or entry.sequence.calls.fault or self._faults.undelivered or unchecked
        )

    def _members(self, entry: Entry) -> Iterable[int]:
        return (
            range(self._watcher.world_size) if entry.sequence.name == "new_group" else entry.ranks
        )

    def _patience_for(self, entry: Entry) -> float:
        return timings.stragglers_of_held_call if entry.held else timings.stragglers

    def _run_id(self) -> dict[str, Any]:
        return {"run": self._shared.run, "epoch": self._shared.epoch}

    def _of_this_run(self, run_id: Mapping[str, Any]) -> bool:
        if self._shared.run and run_id["run"]:
            return bool(run_id["run"] == self._shared.run)
        return bool(run_id["epoch"] == self._shared.epoch)

    def _is_current(self, status: RankStatus) -> bool:
        """Before the ranks have met, another machine's last words may be from an earlier run."""
        if status.answered or self._shared.run or status.who is None:
            return True
        return status.who.machine == self._watcher.who.machine
