"""How the doctors of one job pool their facts in its store.

Processes go by random ids, not by rank, because ranks may be duplicated or absent. Rank 0 leads:
in each round it reads what everyone posted, and publishes one decision.
"""

import json
import zlib
from collections.abc import Callable
from typing import Any

from commcheck._base import Deadline, clock
from commcheck._cli.doctor.deadline import TRANSIT, VERDICT_GRACE, RunDeadline
from commcheck._cli.doctor.facts import Facts
from commcheck._cli.doctor.redact import redact
from commcheck._cli.host import tell_apart
from commcheck._protocol import codec
from commcheck._torch.stores import RawStoreClient

_PREFIX = "commcheck/doctor/1"
_LEADER_KEY = f"{_PREFIX}/leader"
_STRAGGLER_SECONDS = 0.6  # for duplicates, which nobody knows to wait for
_LEAVE_SECONDS = 2.0


class ExchangeError(Exception):
    """This process is left to report alone."""


class DamagedError(ValueError):
    """A message is not the one that was sealed."""


def seal(value: Any, key: str) -> bytes:
    """Compressed, since the arrivals of all ranks must fit in one value of the store."""
    return codec.seal(codec.pack([zlib.compress(json.dumps(value).encode())]), key)


def unseal(line: bytes, key: str) -> Any:
    if (packed := codec.unseal(line, key)) is None:
        raise DamagedError("a message changed on its way to or from the store")
    return json.loads(zlib.decompress(codec.unpack(packed)[0]))


class FactExchange:
    def __init__(self, store: RawStoreClient, me: Facts, deadline: RunDeadline) -> None:
        self.members: list[Facts] = []
        """On the leader, all that each process has posted."""
        self._store, self._me, self._deadline = store, redact(me), deadline
        self._leader = ""

    @property
    def leading(self) -> bool:
        return self._leader == self._me["id"]

    @property
    def prefix(self) -> str:
        """New for each run, since keys outlive a restart by torchrun."""
        return f"{_PREFIX}/{self._leader}"

    def join(self, at_most: float) -> bool:
        """Waits for the other processes. True if they span hosts."""
        if self._me["rank"] == 0:
            self._store.set(_LEADER_KEY, self._me["id"].encode())
        wait = Deadline(at_most)
        complete_since: dict[int, float] = {}

        def roster() -> Any:
            self._follow_leader()
            if self.leading:
                now = clock.now()
                count = self._read_arrivals()
                if self._all_arrived():
                    complete_since.setdefault(count, now)
                settled = now - complete_since.get(count, now) >= self._straggler_wait()
                if settled or wait.expired or self._deadline.expired:
                    self._publish_roster()
            posted = self._read("roster") if self._leader else None
            return posted if posted and self._me["id"] in posted["ids"] else None

        posted = self._deadline.wait_for(roster, grace=2 * TRANSIT)
        if not posted:
            raise ExchangeError(
                "this process came after rank 0 had counted the ranks, or rank 0 never came"
                if self._leader
                else "the store is up, but rank 0 never came"
            )
        self._deadline.shorten(posted["left"])
        return bool(posted["many_hosts"])

    def round(self, name: str, facts: Facts, decide: Callable[[], Any], grace: float) -> Any:
        """Adds `facts` to the leader's `members`, and returns the result of its `decide`."""
        self._write(f"{name}/{self._me['id']}", redact(facts))
        if self.leading:
            for member in self._collect(name, grace + TRANSIT):
                member["silent"] = True
            self._write(name, {"decision": decide()})
        posted = self._deadline.wait_for(lambda: self._read(name), VERDICT_GRACE)
        if not posted:
            raise ExchangeError("rank 0 stopped answering")
        return posted["decision"]

    def latecomers(self) -> list[Facts]:
        """Those that missed the roster, such as a slow process with a duplicate rank."""
        return [arrival["facts"] | {"late": True} for arrival in self._new_arrivals()]

    def leave(self) -> None:
        """The store ends with the leader or its launcher, so the leader waits for the others.

        Where another rank hosts the store, that one waits for the leader in turn.
        """
        self._write(f"left/{self._me['id']}", {})
        if self.leading:
            self._collect("left", VERDICT_GRACE, _LEAVE_SECONDS)
            self._write("closed", True)
        elif self._me["launch"]["hosts_store"]:
            self._deadline.wait_for(lambda: self._read("closed"), VERDICT_GRACE, _LEAVE_SECONDS)

    def _follow_leader(self) -> None:
        """The leader changes if its key was stale, or if two processes claim rank 0."""
        leader = (self._store.get(_LEADER_KEY) or b"").decode()
        if leader != self._leader:
            self._leader, self.members = leader, []
            arrival = seal({"facts": self._me, "left": self._deadline.left()}, "arrivals")
            self._store.append(f"{self.prefix}/arrivals", arrival + b"\n")

    def _new_arrivals(self) -> list[Any]:
        lines = (self._store.get(f"{self.prefix}/arrivals") or b"").splitlines()
        return [unseal(line, "arrivals") for line in lines[len(self.members) :]]

    def _read_arrivals(self) -> int:
        for arrival in self._new_arrivals():
            self.members.append(arrival["facts"])
            self._deadline.shorten(arrival["left"])
        return len(self.members)

    def _all_arrived(self) -> bool:
        expected = max(max(m["launch"]["processes"], m["rank"] + 1) for m in self.members)
        return bool(len(self.members) >= expected)

    def _straggler_wait(self) -> float:
        """A duplicate may stand in for a rank that is merely slow."""
        distinct = len({member["rank"] for member in self.members}) == len(self.members)
        return _STRAGGLER_SECONDS * (1 if distinct else 4)

    def _publish_roster(self) -> None:
        self.members.sort(key=lambda member: (member["rank"], member["host"]))
        labels = tell_apart([(member["host"], member["network_id"]) for member in self.members])
        for member, label in zip(self.members, labels, strict=True):
            member["host"] = label
        roster = {
            "ids": [member["id"] for member in self.members],
            "many_hosts": len({member["network_id"] for member in self.members}) > 1,
            "left": self._deadline.left(),
        }
        self._write("roster", roster)

    def _collect(self, name: str, grace: float, at_most: float = float("inf")) -> list[Facts]:
        """Merges each member's post into `members`, and returns those that posted none."""
        waiting = [member for member in self.members if not member.get("silent")]

        def received(member: Facts) -> bool:
            try:
                posted = self._read(f"{name}/{member['id']}")
            except DamagedError:
                posted = Facts(garbled=True)
            member.update(posted or Facts())
            return posted is not None

        def all_received() -> bool:
            waiting[:] = [member for member in waiting if not received(member)]
            return not waiting

        self._deadline.wait_for(all_received, grace, at_most)
        return waiting

    def _write(self, key: str, value: Any) -> None:
        self._store.set(f"{self.prefix}/{key}", seal(value, key))

    def _read(self, key: str) -> Any:
        value = self._store.get(f"{self.prefix}/{key}")
        return None if value is None else unseal(value, key)
