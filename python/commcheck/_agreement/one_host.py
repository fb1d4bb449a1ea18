"""All ranks share a segment. No healthy call touches the store."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from commcheck import _clock
from commcheck._agreement import inquiry
from commcheck._agreement.absence_report import Presence
from commcheck._agreement.meeting import REPORT, WARNING, Meeting
from commcheck._agreement.record import DAMAGED, Record, seal, sign, unseal
from commcheck._agreement.verdict import Verdict, judge, unpack_verdict
from commcheck._agreement.workers import Job

if TYPE_CHECKING:
    from commcheck._agreement.call import Call
    from commcheck._agreement.session import Session
    from commcheck._native.host import Rounds

_STALLED = sign(call="a transfer that did not finish")


class OneHost(Meeting):
    host: Rounds

    def __init__(self, session: Session, host: Rounds) -> None:
        super().__init__(session)
        self.host = host
        self.posted: tuple[bytes, bytes] | None = None  # by express.py, for `meet` to take over

    def meet(
        self, call: Call, signature: bytes, payload: bytes, source: int
    ) -> Sequence[bytes] | Verdict:
        host = self.host
        if self.posted is None:
            payloads = host.meet(signature, payload, call.site, source)
        elif self.posted == (signature, payload):
            self.posted = payloads = None
        else:
            raise RuntimeError("an earlier checked call on this group was cut short")
        if payloads is None:
            if not call.wait(host.wait) and host.give_up():
                return self._conclude(call)
            payloads = host.unanimous_payloads(signature, source)
        if payloads is None or call.failure:
            return judge(read_records(host, self.session.ranks), call.number, source)
        return payloads

    def abandon(self, call: Call) -> Verdict:
        # Posted after the close, the record is not counted but still shows that this rank is here.
        self.host.close()
        self.host.post(_STALLED, call.moving.encode(), call.site)
        return self._conclude(call)

    def warn(self, call: Call) -> None:
        if self.host.claim(WARNING, call.warning_number):
            Job(
                lambda: call.log_delay(inquiry.investigate(call, self._roll(call), {})),
                deferred=True,
            )

    def _conclude(self, call: Call) -> Verdict:
        host = self.host
        patience = 0.0
        if host.claim(REPORT, 1):
            patience = inquiry.PATIENCE
        else:
            give_up = _clock.now() + inquiry.REPORT_WAIT
            while not host.report() and _clock.now() < give_up:
                time.sleep(0.01)
        if not host.report():
            report = inquiry.investigate(
                call, self._roll(call), self.gone(), patience, self._latecomers
            )
            host.propose_report(seal(report.pack(), "report"))
        return unpack_verdict(unseal(host.report(), "report")) or inquiry.investigate(
            call, self._roll(call), self.gone(), 0.0
        )

    def _roll(self, call: Call) -> dict[int, str]:
        """Where the ranks wait that the round has counted."""
        number = self.host.number() + (bool(call.moving) and not self.closed())
        records = read_records(self.host, self.session.ranks)
        return {
            rank: records[rank].site.decode()
            for member, rank in enumerate(self.session.ranks)
            if self.host.arrived(member) >= number
        }

    def _latecomers(self) -> dict[int, Presence]:
        """The ranks that have reached the round since it was closed. This needs no store."""
        return {
            rank: Presence(site.decode(), 0.0, text.decode() if mark == _STALLED else "")
            for rank, (mark, text, site) in read_records(self.host, self.session.ranks).items()
            if mark
        }


def read_records(host: Rounds, ranks: Sequence[int]) -> dict[int, Record]:
    return {rank: Record(*(host.read(member) or DAMAGED)) for member, rank in enumerate(ranks)}
