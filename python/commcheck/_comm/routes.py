"""What a group's first checked call found out, for commands that report it."""

from typing import Any

from commcheck._comm.registry import communicator_of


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
    if len(comm.hosts) == comm.size:
        return "store and backend"
    return "shared memory on each host, store and backend between hosts"
