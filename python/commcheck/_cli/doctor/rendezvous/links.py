"""Tries a connection between each pair of hosts, on the addresses that the job would use."""

import contextlib
import os
import socket

from commcheck._base import Deadline, settings, start_thread
from commcheck._cli.doctor.facts import Facts, JobFacts, Section, group_by
from commcheck._cli.doctor.interfaces import (
    OWN_LINKS,
    backend_addresses,
    gloo_addresses,
    gloo_names,
    is_loopback,
)
from commcheck._cli.doctor.rendezvous.master import connect_failure

_CONNECTIONS_AT_ONCE = 128
_SHORTEST_TRY = 0.2
_TOKEN_BYTES = 16


def listen(facts: Facts) -> list[Section]:
    """Answers with a random token until the process ends: two hosts can have one address."""
    listeners = []
    wanted = {backend: backend_addresses(facts, backend) for backend in ("gloo", "nccl")}
    for backend, addresses in (wanted | {OWN_LINKS: _own_link_addresses(facts)}).items():
        for address in addresses:
            if is_loopback(address) or "%" in address:
                continue  # neither means anything to another host
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            with contextlib.suppress(OSError):  # the backend then fails too, and says why
                server = socket.create_server((address, 0), family=family, backlog=4096)
                token = os.urandom(_TOKEN_BYTES // 2).hex()
                start_thread(_serve, server, token)
                port = server.getsockname()[1]
                listeners.append(
                    {"backend": backend, "address": address, "port": port, "token": token}
                )
    return listeners


def plan(job: JobFacts) -> Section:
    """The first process of each host tries the listeners of the others."""
    reporting = (member for member in job.members if "listeners" in member)
    firsts = [host[0] for host in group_by(reporting, lambda m: m["network_id"]).values()]
    targets = [
        {"id": member["id"], **listener}
        for member in firsts
        for listener in member["listeners"]
        if listener["backend"] == job.backend
        or (
            listener["backend"] == OWN_LINKS
            and listener["address"] not in backend_addresses(member, job.backend)
        )
    ]
    return {"callers": [member["id"] for member in firsts], "targets": targets}


def find_broken(links: Section, my_id: str, seconds: float) -> list[Section]:
    if my_id not in links["callers"]:
        return []
    targets = [target for target in links["targets"] if target["id"] != my_id]
    deadline, pending, broken = Deadline(seconds), enumerate(targets), {}

    def call_next() -> None:
        for index, target in pending:
            if error := _call(target, deadline):
                broken[index] = {key: target[key] for key in ("id", "address", "backend")}
                broken[index]["error"] = error

    for thread in [start_thread(call_next) for _ in targets[:_CONNECTIONS_AT_ONCE]]:
        thread.join()
    return [broken[index] for index in sorted(broken)]


def _own_link_addresses(facts: Facts) -> list[str]:
    """Where checked calls and the guard would listen."""
    if not settings.allows_links() or "host_address" not in facts.get("network", {}):
        return []
    if gloo_names(facts):
        return gloo_addresses(facts)[:1]
    for store in facts.get("master", {}).get("addresses", []):
        family = socket.AF_INET6 if ":" in store else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((store, 1))  # sends nothing
            return [probe.getsockname()[0]]
    return []


def _call(target: Section, deadline: Deadline) -> str | None:
    if (seconds := deadline.remaining) < _SHORTEST_TRY:
        return None  # a whole batch of links was broken, which is news enough
    try:
        with socket.create_connection((target["address"], target["port"]), seconds) as connection:
            token = connection.recv(_TOKEN_BYTES)
    except OSError as error:
        return connect_failure(error)[1]
    return None if token == target["token"].encode() else "something else answers at that address"


def _serve(server: socket.socket, token: str) -> None:
    while True:
        with contextlib.suppress(ConnectionError), server.accept()[0] as connection:
            connection.sendall(token.encode())
