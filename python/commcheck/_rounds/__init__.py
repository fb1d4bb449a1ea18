"""The ways in which a group's ranks post their records and learn one verdict."""

from commcheck._rounds.attempts import release
from commcheck._rounds.bootstrap import Bootstrap
from commcheck._rounds.failover import FailoverStore, Reservation, reserve_stores
from commcheck._rounds.group_store import GroupStore
from commcheck._rounds.interface import Rounds, Waiter
from commcheck._rounds.links import LinkRounds
from commcheck._rounds.shared_memory import SharedMemoryRounds
from commcheck._rounds.topology import Topology

__all__ = [
    "Bootstrap",
    "FailoverStore",
    "GroupStore",
    "LinkRounds",
    "Reservation",
    "Rounds",
    "SharedMemoryRounds",
    "Topology",
    "Waiter",
    "release",
    "reserve_stores",
]
