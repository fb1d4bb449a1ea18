"""The guards of a job find each other by a checked call that no thread of the program waits for."""

import math
import threading
import uuid
from collections.abc import Callable
from typing import NamedTuple

from commcheck import _torch
from commcheck._comm import Call, Communicator
from commcheck._guard.compare.relay import Relay
from commcheck._native.host import SegmentRounds
from commcheck._rounds import LinkRounds
from commcheck._status import Watcher
from commcheck._torch.interception import dispatch

# Raised whenever the hashes, messages or answers of the guards change.
PROTOCOL = 5


class GuardPeers(NamedTuple):
    run: str  # new for each init_process_group, and the same on all ranks
    rounds: SegmentRounds | None
    neighbours: dict[int, int]  # the member number in `rounds` of each rank that shares memory
    relay: Relay | None  # if the hosts have links


class Interrupted(Exception):
    pass


class _BootstrapCall(Call):
    stop: threading.Event

    def wait(self, done: Callable[[float], bool]) -> bool:
        """Without deadline or warning: a rank that never comes has no guard, which is no fault."""
        while not done(0.02):
            if self.stop.is_set():
                raise Interrupted
            if self.comm.rounds.closed():
                return False
        return True


def find_guards(watcher: Watcher, stop: threading.Event) -> GuardPeers:
    """Raises Interrupted once `stop` is set, and a CommCheckError if another rank has left."""
    comm = _private_communicator(watcher, stop)
    call = _BootstrapCall("the guard's bootstrap", None, math.inf, PROTOCOL, comm)
    call.stop = stop
    relay = None
    try:
        with call:
            (run,) = call.agree(0, None, None, uuid.uuid4().hex.encode(), 0)
        if isinstance(rounds := comm.rounds, LinkRounds) and rounds.has_links:
            relay, rounds.peers = Relay(comm.rank, rounds.topology, rounds.peers), {}
    finally:
        comm.rounds.close()
    comm.release_keys()
    neighbours = {rank: member for member, rank in enumerate(comm.local_ranks)}
    peers = GuardPeers(run.decode(), comm.rounds.host, neighbours, relay)
    comm.rounds.host = None  # the segment must not wait for the collector
    return peers


def _private_communicator(watcher: Watcher, stop: threading.Event) -> Communicator:
    while (group := _torch.default_group()) is None or not dispatch.has_ranks(group):
        if stop.wait(0.001):
            raise Interrupted
    return Communicator(group, watcher, key_prefix="guard/")
