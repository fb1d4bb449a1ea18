"""All ranks share a segment. No healthy call touches the store."""

from collections.abc import Callable, Sequence

from commcheck._base import Deadline, Future, timings
from commcheck._native.host import SegmentRounds
from commcheck._protocol import (
    DAMAGED,
    Membership,
    Record,
    Verdict,
    judge,
    seal,
    sign,
    unpack_verdict,
    unseal,
)
from commcheck._rounds.group_store import GroupStore
from commcheck._rounds.interface import REPORT, WARNING, Rounds, Waiter
from commcheck._status import Presence, investigate

_STALLED = sign(call="a transfer that did not finish")


class SharedMemoryRounds(Rounds):
    host: SegmentRounds

    def __init__(self, members: Membership, store: GroupStore, host: SegmentRounds) -> None:
        super().__init__(members)
        self._store = store
        self.host = host

    def meet(
        self, waiter: Waiter, signature: bytes, payload: bytes, source: int
    ) -> Sequence[bytes] | Verdict:
        host, payloads = self.host, None
        if not self.resumes(signature):
            payloads = host.meet(signature, payload, waiter.site, source)
        if payloads is None:
            if not waiter.wait(host.wait) and host.give_up():
                return self._conclude(waiter)
            payloads = host.unanimous_payloads(signature, source)
        if payloads is None or waiter.failure:
            return judge(read_records(host, self.members.ranks), waiter.number, source)
        return payloads

    def abandon(self, waiter: Waiter) -> Verdict:
        # Posted after the close, the record is not counted but still shows that this rank is here.
        self.host.close()
        self.host.post(_STALLED, waiter.moving.encode(), waiter.site)
        return self._conclude(waiter)

    def warn(self, waiter: Waiter) -> None:
        if self.host.claim(WARNING, waiter.warning_number):
            Future(
                lambda: waiter.log_delay(self._report(waiter, {}, timings.answer)), deferred=True
            )

    def _conclude(self, waiter: Waiter) -> Verdict:
        """One rank asks where the others are, and all raise its report."""
        host = self.host
        reports = host.claim(REPORT, 1)
        if not reports:
            Deadline(timings.report).poll(host.report, 0.01)
        if not host.report():
            seconds = timings.answer if reports else 0.0  # the reporter has failed too
            report = self._report(waiter, self.gone(), seconds, self._latecomers)
            host.propose_report(seal(report.pack(), "report"))
        agreed = unpack_verdict(unseal(host.report(), "report"))
        return agreed or self._report(waiter, self.gone(), 0.0)

    def _report(
        self,
        waiter: Waiter,
        gone: dict[int, str],
        seconds: float,
        latecomers: Callable[[], dict[int, Presence]] = dict,
    ) -> Verdict:
        watcher, arrived = self._store.watcher, self._arrived(waiter)
        return investigate(watcher, self.members, waiter, arrived, gone, seconds, latecomers)

    def _arrived(self, waiter: Waiter) -> dict[int, str]:
        """Where the ranks wait that the round has counted."""
        number = self.host.number() + (bool(waiter.moving) and not self.closed())
        records = read_records(self.host, self.members.ranks)
        return {
            rank: records[rank].site.decode()
            for member, rank in enumerate(self.members.ranks)
            if self.host.arrived(member) >= number
        }

    def _latecomers(self) -> dict[int, Presence]:
        """The ranks that have reached the round since it was closed. This needs no store."""
        return {
            rank: Presence(site.decode(), 0.0, text.decode() if signature == _STALLED else "")
            for rank, (signature, text, site) in read_records(self.host, self.members.ranks).items()
            if signature
        }


def read_records(host: SegmentRounds, ranks: Sequence[int]) -> dict[int, Record]:
    return {rank: Record(*(host.read(member) or DAMAGED)) for member, rank in enumerate(ranks)}
