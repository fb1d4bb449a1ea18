"""A round on each host, and then up and down a tree of TCP links between the hosts' leaders.

Links can only say that all ranks agree. Everything else is settled in the store, in a round of the
same number: records that differ, a rank that gives up, and a link that breaks. The last two close
all links for good. Whoever has a verdict then copies it to the store, for those that lack it.
"""

import contextlib
import functools
import socket
from collections.abc import Sequence

from commcheck._base import Deadline, Future, log, timings
from commcheck._native.host import SegmentRounds
from commcheck._native.links import Tree, TreeRounds
from commcheck._protocol import (
    GO,
    TOTAL,
    Membership,
    Question,
    Record,
    Verdict,
    sign,
    total,
)
from commcheck._rounds.group_store import GroupStore
from commcheck._rounds.hierarchy import HierarchicalRounds
from commcheck._rounds.interface import Waiter
from commcheck._rounds.shared_memory import read_records
from commcheck._rounds.store import Decide
from commcheck._rounds.topology import (
    FAN_OUT,
    PAYLOADS,
    ROUNDS,
    Topology,
)
from commcheck._rounds.wiring import Wiring
from commcheck._status import questions
from commcheck._store import Connection, StoreLost, elect

_READY = sign(call="the first round on the links")
_COPIED = "links"  # the message of a verdict that the links gave
_MOST_ASKED = 256
END_KEYS = ("links/ended", "links/asker")


class LinkRounds(HierarchicalRounds):
    max_payload = 16 << 10  # beyond this, a second round costs less than the copies in the first

    def __init__(
        self,
        members: Membership,
        store: GroupStore,
        host: SegmentRounds | None,
        topology: Topology,
        wiring: Wiring,
        on_gloos_network: bool,
    ) -> None:
        super().__init__(members, store, host)
        self.topology = topology
        self.on_gloos_network = on_gloos_network
        self.peers: dict[int, socket.socket] = {}  # the links for payloads, by group rank
        self._wiring: Wiring | None = wiring
        self._leads = members.group_rank == members.local[0]
        self._tree: Tree | None = None
        self.on_links: TreeRounds | None = None  # while the links stand
        self._tree_rounds: TreeRounds | None = None
        self._outcome: tuple[int, Sequence[bytes]] = 0, ()  # of the last round that went on here
        self._closing: Future[None] | None = None
        self._on_store = False  # for good
        self._in_store = 0  # the latest round that began on links and left keys
        self._next_question = Deadline(0.0)
        self._trouble = ""  # in making this rank's links

    def meet(
        self, waiter: Waiter, signature: bytes, payload: bytes, source: int
    ) -> Sequence[bytes] | Verdict:
        if self._wiring is not None and (refusal := self._connect(waiter)):
            return refusal
        resumes = self.resumes(signature)
        if resumes and self._outcome[0] == self.number:
            return self._outcome[1]
        if self._on_store:
            outcome = super().meet(waiter, signature, payload, source)
        else:
            record = Record(signature, payload, waiter.site)
            outcome = self._meet_on_links(waiter, record, source, resumes)
        if isinstance(outcome, Verdict):
            if outcome.kind != GO:
                return outcome
            if outcome.message != _COPIED and not self._on_store:
                self._fall_back()
            outcome = outcome.payloads
        self._outcome = self.number, outcome
        if self.client.lost:  # a subgroup needs another store, in case of a fault
            self._remember()
        return outcome

    @property
    def has_links(self) -> bool:
        return not self._on_store

    def give_up(self, decide: Decide) -> Verdict | None:
        self._end_links()
        if not (self._on_store or self.closed() or self.gone()):
            self.client.run(self._await_hosts, timings.link_grace + timings.store_request)
        return super().give_up(decide)

    def abandon(self, waiter: Waiter) -> Verdict:
        self._close_tree()
        return self.with_store(waiter, functools.partial(super().abandon, waiter))

    def arrived(self, store: Connection, number: int) -> dict[int, str]:
        """Hosts post only once the links are closed, so it is surer to ask the ranks."""
        if self._on_store or self.members.size > _MOST_ASKED:
            return super().arrived(store, number)
        return {}

    def interrupt(self, closed: str) -> None:
        if closed == self._links_key:
            self._close_tree()
        elif closed == f"{self._links_key}/copy":
            self.client.start(self._copy_verdict)
        super().interrupt(closed)

    def keep_report(self, store: Connection) -> None:
        if self._closing is not None and self._tree is not None and self._tree.closed():
            self._closing.wait(timings.let_go)  # torch would warn of a request that fails
        super().keep_report(store)

    def close_rounds(self, exit_reason: str) -> None:
        self._close_tree()
        if not self._on_store:
            with contextlib.suppress(StoreLost):
                if self.number > max(self._latest()[0], self._in_store):
                    self._end_links()
                else:
                    self.client.run(self._copy_verdict)
        super().close_rounds(exit_reason)

    def close(self) -> None:
        self.on_links = None
        self._close_tree()
        if self._closing is not None:
            self._closing.wait(timings.store_silent)
        if self._wiring is not None:
            self._wiring.close()
        for link in self.peers.values():
            link.close()

    def _connect(self, waiter: Waiter) -> Verdict | None:
        """Makes the links, and agrees in a round on whether all stand."""
        wiring, self._wiring, ranks = self._wiring, None, self.members.ranks
        assert wiring is not None
        # A rank that waits for a link must not be taken for an absent one.
        limit = Deadline(min(timings.link_setup, max(waiter.remaining, timings.least_round) / 2))
        try:
            waiter.wait(lambda s: wiring.pump(min(s, limit.remaining)) or limit.expired)
        finally:
            wiring.close()
        made, missing = wiring.made, wiring.missing
        for link in missing & wiring.failures.keys():
            cause = wiring.failures[link]
            self._trouble = f"it cannot connect to rank {ranks[link[1]]}: {cause}"
        self.peers = {peer: link for (purpose, peer), link in made.items() if purpose == PAYLOADS}
        if self._leads:
            ends = {peer: each.detach() for (why, peer), each in made.items() if why == ROUNDS}
            parent = ends.pop(self.topology.parents.get(self.members.group_rank, -1), -1)
            self._tree = Tree(parent, list(ends.values()), timings.link_patience)
            if missing:
                self._close_tree()
        self._tree_rounds = self.on_links = TreeRounds(self.host, self._tree, self.members.local)
        if self._leads:
            self._closing = Future(self._hand_over, deferred=True)
        waiter.note_all_present()
        failure, waiter.failure = waiter.failure, None  # that is for the next round
        try:
            outcome = self.meet(waiter, _READY, bytes([bool(missing)]), TOTAL)
        finally:
            waiter.failure = failure
        if isinstance(outcome, Verdict):
            return outcome
        if total(outcome) and not self._on_store:
            self._fall_back()
        waiter.note_all_present()
        return None

    def _meet_on_links(
        self, waiter: Waiter, own: Record, source: int, posted: bool
    ) -> Sequence[bytes] | Verdict:
        rounds = self._tree_rounds
        assert rounds is not None
        if not posted:
            self.number += 1
            if (
                payloads := rounds.meet(self.number, *own, source, bool(waiter.failure))
            ) is not None:
                return payloads
        if not waiter.wait(lambda seconds: rounds.wait(seconds) or self._is_passed_over()):
            self._close_tree()
        over = rounds.wait(0)
        if (payloads := rounds.payloads()) is not None:
            return payloads
        if over and self._leads:
            return self.with_store(waiter, lambda: self._lead_in_store(waiter, own, source))
        if over and self.host and (verdict := self.published(self.host)):
            self._in_store = self.number
            return verdict
        decide = functools.partial(self._decide, waiter.number, source)
        return self.with_store(waiter, lambda: self.settle(waiter, self.give_up(decide)))

    def _lead_in_store(self, waiter: Waiter, own: Record, source: int) -> Verdict:
        members, host = self.members, self.host
        if self._closing is not None and not self._closing.has_thread:
            self.client.run(self._copy_verdict)
        self.client.start(functools.partial(self._remove_old_round, number=self._in_store))
        self._in_store = self.number
        records = {members.rank: own} if host is None else read_records(host, members.local_ranks)
        decide = functools.partial(self._decide, waiter.number, source)
        return self.settle(waiter, self.post_for_host(waiter, records, decide))

    def _is_passed_over(self) -> bool:
        """Whether the round is decided while this rank's leader is stopped. The links stay open."""
        if self._leads or not self._leader_is_stopped():
            return False
        with contextlib.suppress(StoreLost):
            if self.members.group_rank == self.members.local[1] and self._next_question.expired:
                self._next_question = Deadline(timings.link_verdict)
                self._ask({0}, f"{self._links_key}/copy", self._next_question)
            return self._decided_without_leader()
        return False

    def _ask(self, group_ranks: set[int], request: str, deadline: Deadline) -> None:
        """Their watchers call `interrupt` with the request."""
        ranks = [self.members.ranks[each] for each in group_ranks]
        question, who = Question(group=self.members.key, closed=request), self.watcher.who
        self.client.start(lambda store: questions.ask(store, who, ranks, question, deadline))

    def _fall_back(self) -> None:
        """Every rank does this after the same round. One of those that know the cause says so."""
        self._on_store = True
        self.close()
        reason = self._trouble or (self._tree.failure() if self._tree else "")
        log.logger.info("commcheck: a group's rounds go through the store from now on")
        key = f"links/warned/{self.watcher.who.restart}"
        with contextlib.suppress(StoreLost):
            if reason and self.client.run(lambda store: elect(store, key)):
                log.warn(
                    f"commcheck: on rank {self.members.rank}, {reason}. Checked calls go through "
                    "the job's store instead, which is slower. COMMCHECK_LINKS=0 chooses that."
                )

    @property
    def _links_key(self) -> str:
        return f"{self.rounds.prefix}/links"

    def _close_tree(self) -> None:
        if self._tree is not None:
            self._tree.close()

    def _wake_host(self) -> None:
        super()._wake_host()
        self._close_tree()

    def _latest(self) -> tuple[int, Verdict]:
        number, payloads = self._outcome
        if self._tree_rounds is not None and (newest := self._tree_rounds.latest())[0] > number:
            number, payloads = newest
        return number, Verdict(GO, payloads, (), _COPIED)

    def _remember(self) -> None:
        number, verdict = self._latest()
        if number and not self._on_store:
            self.store.remember(self.suffix, number, verdict)

    def _hand_over(self) -> None:
        """A leader's thread, since the rank may be back in the program when the links close."""
        assert self._tree is not None
        self._tree.wait_closed()
        self._remember()
        with contextlib.suppress(StoreLost), self.client.connect(dedicated=False) as store:
            self._copy_verdict(store)
            if self._in_store < self._latest()[0]:
                self._remove_old_round(store, self._in_store)

    def _copy_verdict(self, store: Connection) -> None:
        number, verdict = self._latest()
        if number and not self._on_store:
            self.rounds.propose(store, number, verdict)
        if self.members.group_rank == 0 and self._tree is not None and self._tree.closed():
            store.set(f"{self._links_key}/ended", b"the root decides no more")

    def _remove_old_round(self, store: Connection, number: int) -> None:
        if number and self.members.group_rank == 0 and number < self._tree_round():
            self.rounds.remove(store, [number])

    def _tree_round(self) -> int:
        """All ranks have begun this round."""
        return self._tree.decided() if self._tree else 0

    def _await_hosts(self, store: Connection) -> None:
        """Those that were in time have only now turned to the store, and must not seem late."""
        number, grace = self.number, Deadline(timings.link_grace)
        grace.poll(lambda: self.closed() or self.rounds.verdict(store, number), 0.02, 0.1)

    def _end_links(self) -> None:
        """Returns when the store has this round's verdict, if the links gave one to anybody.

        The root says when that is so. If it is silent, the others have had time for their copies.
        """
        self._close_tree()
        if self._on_store or (self.host is not None and self.host.give_up()):
            return
        members, number, key = self.members, self.number, self._links_key
        deadline = Deadline(timings.link_verdict)

        def is_safe(store: Connection) -> bool:
            return store.has(f"{key}/ended") or self.rounds.verdict(store, number) is not None

        def wait(store: Connection) -> None:
            if deadline.capped(timings.link_hang_up * self._leads).poll(lambda: is_safe(store)):
                return
            # Only the store leads past a leader that is frozen or cut off.
            asked = set() if self._leads else {members.local[0]}
            if elect(store, f"{key}/asker"):
                asked |= {*self.topology.leaders[: FAN_OUT + 1]}
            self._ask(asked, key, deadline)
            deadline.poll(lambda: is_safe(store))

        self.client.run(wait, timings.link_verdict + timings.store_request)
