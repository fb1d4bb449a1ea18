"""Which keys a group's rounds use. Keys outlive restarts, and the names of groups repeat.

So ranks meet in numbered attempts. A rank that finds its seat taken knows that the attempt is from
an earlier run, marks it stale, and all move on.
"""

from commcheck._base import Deadline, Identity, process, timings
from commcheck._protocol import CLOSED, STALE, Membership, Verdict
from commcheck._rounds.hierarchy import HierarchicalRounds
from commcheck._rounds.links import END_KEYS
from commcheck._rounds.store import StoreRounds
from commcheck._status import questions
from commcheck._store import Connection, elect


def take_seat(store: Connection, members: Membership, me: Identity) -> str:
    """The prefix of this run's attempt."""
    hint, attempt = f"{members.key}/attempt", 0
    while True:
        rounds = StoreRounds(f"{members.key}/{attempt}", members.size)
        seated = elect(store, f"{rounds.prefix}/seat/{members.group_rank}")
        verdict = rounds.verdict(store, 1) if seated else None
        # A mark of staleness may have been deleted with the attempt, but not the hint.
        hinted = int(value) if (value := store.peek(hint)).isdigit() else 0
        if seated and verdict is None and hinted <= attempt:
            return rounds.prefix
        if verdict and verdict.kind == CLOSED and _is_of_this_run(store, me, verdict):
            return rounds.prefix
        if hinted <= attempt:
            store.set(hint, b"%d" % (attempt + 1))
        for number in (1, 2):
            rounds.propose(store, number, Verdict(STALE))
        attempt = max(attempt + 1, hinted)


def release(store: Connection, members: Membership, attempt: str, last_round: int) -> None:
    """Gives up a rank's seat. The last to do so deletes the attempt, which a later run can use."""
    store.delete(f"{attempt}/seat/{members.group_rank}")
    if store.add(f"{attempt}/released", 1) != members.size:
        return
    calls = StoreRounds(attempt + HierarchicalRounds.suffix, len(members.hosts))
    if len(members.hosts) > 1:
        calls.remove(store, range(max(1, last_round - 3), last_round + 3))
    for key in ("report", "reporter", *END_KEYS):
        store.delete(f"{calls.prefix}/{key}")
    store.delete(f"{members.key}/alive")
    store.delete(f"{attempt}/released")
    # The first verdict goes last: while it stands, newcomers take the attempt for stale.
    StoreRounds(attempt, members.size).remove(store, (2, 1))


def _is_of_this_run(store: Connection, me: Identity, closure: Verdict) -> bool:
    """Whether this rank is late for a closed attempt, rather than early after a restart."""
    rank, mailbox = closure.message.split()
    answered = questions.ask(store, me, [int(rank)], {}, Deadline(timings.answer))
    entry = answered.get(int(rank)) or questions.read_registration(store, int(rank))
    if entry is None or entry.mailbox != mailbox:
        return False
    if answered:
        return not entry.answer["destroyed"]
    if (state := entry.who.state(me)) == process.DEAD:
        return not entry.who.predates(me)
    return state is not None and not entry.exit_reason  # it is only slow to answer
