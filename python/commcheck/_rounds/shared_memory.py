"""All ranks share a segment. No healthy call touches the store."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from commcheck._base import clock
from commcheck._base.threads import Future
from commcheck._base.timings import timings
from commcheck._protocol.codec import seal, unseal
from commcheck._protocol.record import DAMAGED, Record, sign
from commcheck._protocol.verdict import Verdict, judge, unpack_verdict
from commcheck._rounds.interface import REPORT, WARNING, Rounds
from commcheck._status import polling
from commcheck._status.absence_report import Presence

if TYPE_CHECKING:
    from commcheck._comm.call import Call
    from commcheck._comm.communicator import Communicator
    from commcheck._native.host import SegmentRounds

_STALLED = sign(call="a transfer that did not finish")


class OneHost(Rounds):
    host: SegmentRounds

    def __init__(self, comm: Communicator, host: SegmentRounds) -> None:
        super().__init__(comm)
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
            return judge(read_records(host, self.comm.ranks), call.number, source)
        return payloads

    def abandon(self, call: Call) -> Verdict:
        # Posted after the close, the record is not counted but still shows that this rank is here.
        self.host.close()
        self.host.post(_STALLED, call.moving.encode(), call.site)
        return self._conclude(call)

    def warn(self, call: Call) -> None:
        if self.host.claim(WARNING, call.warning_number):
            Future(
                lambda: call.log_delay(polling.investigate(call, self._roll(call), {})),
                deferred=True,
            )

    def _conclude(self, call: Call) -> Verdict:
        host = self.host
        patience = 0.0
        if host.claim(REPORT, 1):
            patience = timings.answer
        else:
            give_up = clock.now() + timings.report
            while not host.report() and clock.now() < give_up:
                time.sleep(0.01)
        if not host.report():
            report = polling.investigate(
                call, self._roll(call), self.gone(), patience, self._latecomers
            )
            host.propose_report(seal(report.pack(), "report"))
        return unpack_verdict(unseal(host.report(), "report")) or polling.investigate(
            call, self._roll(call), self.gone(), 0.0
        )

    def _roll(self, call: Call) -> dict[int, str]:
        """Where the ranks wait that the round has counted."""
        number = self.host.number() + (bool(call.moving) and not self.closed())
        records = read_records(self.host, self.comm.ranks)
        return {
            rank: records[rank].site.decode()
            for member, rank in enumerate(self.comm.ranks)
            if self.host.arrived(member) >= number
        }

    def _latecomers(self) -> dict[int, Presence]:
        """The ranks that have reached the round since it was closed. This needs no store."""
        return {
            rank: Presence(site.decode(), 0.0, text.decode() if mark == _STALLED else "")
            for rank, (mark, text, site) in read_records(self.host, self.comm.ranks).items()
            if mark
        }


def read_records(host: SegmentRounds, ranks: Sequence[int]) -> dict[int, Record]:
    return {rank: Record(*(host.read(member) or DAMAGED)) for member, rank in enumerate(ranks)}
