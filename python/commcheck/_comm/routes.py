"""What a group's first checked call found out, for commands that report it."""

from typing import Any

from commcheck._comm.registry import communicator_of
from commcheck._rounds import LinkRounds


def hosts_of(group: Any = None) -> list[list[int]]:
    """The global ranks that share memory."""
    comm = communicator_of(group)
    return [[comm.ranks[group_rank] for group_rank in group_ranks] for group_ranks in comm.hosts]


def describe_route(group: Any = None) -> str:
    comm = communicator_of(group)
    if not comm.hosts:
        return "not known before the first checked call"
    if comm.size == 1:
        return "one rank"
    if len(comm.hosts) == 1:
        return "shared memory"
    linked = isinstance(comm.rounds, LinkRounds) and comm.rounds.has_links
    between = "links and backend" if linked else "store and backend"
    if len(comm.hosts) == comm.size:
        return between
    return f"shared memory on each host, {between} between hosts"
