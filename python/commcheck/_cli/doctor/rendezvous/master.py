"""Reaches the store at MASTER_ADDR:MASTER_PORT, or says what is there instead."""

import errno
import socket
import sys

import psutil

from commcheck._base import clock
from commcheck._cli.doctor.children import Probe, ProbeServer
from commcheck._cli.doctor.deadline import RunDeadline
from commcheck._cli.doctor.facts import Section
from commcheck._cli.doctor.redact import redact
from commcheck._torch.stores import RawStoreClient, WrongReplyError

OWNER_KEY = "commcheck/doctor"  # only a store that doctor itself hosts has this key
_ATTEMPT_SECONDS = 2.0
_REQUEST_SECONDS = 10.0
_HINT_AFTER = 10.0

# From least to most progress, with the seconds after which a state counts as final. A name can
# appear late, and a proxy closes connections until its service is up. Rank 0 can be very late.
_RETRY_SECONDS = {
    "unresolved": 10.0,
    "unreachable": float("inf"),
    "dropped": float("inf"),
    "refused": float("inf"),
    "closes": 10.0,
    "silent": 10.0,
    "not-a-store": 0.0,
    "other-store": 1.0,
    "ok": 0.0,
}


class Master:
    def __init__(self, launch: Section, deadline: RunDeadline, plain: ProbeServer) -> None:
        self.facts: Section = {}
        """The latest diagnosis. `state` is a key of _RETRY_SECONDS."""
        self.store_probe: Probe | None = None
        self.is_this_host = False
        self._address, self._port = launch["address"], launch["port"]
        self._agent_store = launch["agent_store"]
        self._deadline = deadline
        self._plain = plain
        self._client: RawStoreClient | None = None

    def host(self, with_torch: ProbeServer) -> None:
        """Starts the store, as rank 0 of a job does, unless the port is in use."""
        if self.port_is_free():
            probe = self.store_probe = with_torch.start("store", port=self._port, key=OWNER_KEY)
            self._deadline.wait_for(lambda: probe.done() or "port" in probe.facts())
            if probe.done() and not self.port_is_free():
                self.store_probe = None  # another process took the port while torch loaded

    def port_is_free(self) -> bool:
        dual = socket.has_dualstack_ipv6()
        with socket.socket(socket.AF_INET6 if dual else socket.AF_INET) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if dual:
                trial.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            try:
                trial.bind(("", self._port))
            except OSError as error:
                holder = _holder(self._port) if error.errno == errno.EADDRINUSE else None
                self.facts |= {"bind_error": error.strerror, "holder": holder}
                return False
        return True

    def connect(self, at_most: float) -> RawStoreClient | None:
        wait = self._deadline.capped(at_most)
        since, hinted = clock.now(), False
        for _ in wait.attempts(0.1, 0.25):
            before = self.facts.get("state")
            self.attempt()
            now, state = clock.now(), self.facts["state"]
            since = since if state == before else now
            seconds = _RETRY_SECONDS[state]
            if "bind_error" in self.facts:
                seconds = min(seconds, _RETRY_SECONDS["other-store"])
            if now - since >= seconds or wait.expired:
                break
            if wait.elapsed > _HINT_AFTER and not hinted:
                hinted = True
                print(
                    f"commcheck doctor: no store yet at {redact(self._address)!r}:{self._port} "
                    f"({state}); waiting {self._deadline.remaining:.0f} s more for rank 0",
                    file=sys.stderr,
                )
        return self._client

    def resolve(self) -> list[str]:
        if not self.facts.get("addresses"):
            probe = self._plain.start("resolve", name=self._address)
            self._deadline.wait_for(probe.done, grace=0.3)
            found = probe.facts()
            self.is_this_host = bool(found.get("own_address"))
            self.facts["addresses"] = found.get("addresses", [])
            if not self.facts["addresses"]:
                # An attempt that the deadline cut short says less than the one before it.
                detail = found.get("error", self.facts.get("detail", "the resolver did not answer"))
                self.facts |= {"state": "unresolved", "detail": detail}
        return list(self.facts["addresses"])

    def attempt(self) -> None:
        outcomes = []
        for address in self.resolve():
            outcomes.append(self._try(address))
            state, detail = max(outcomes, key=lambda each: list(_RETRY_SECONDS).index(each[0]))
            self.facts |= {"state": state, "detail": detail}
            if self._client or self._deadline.left(grace=1.0) <= 0:
                return

    def _try(self, address: str) -> tuple[str, str]:
        try:
            connection = socket.create_connection((address, self._port), _ATTEMPT_SECONDS)
        except OSError as error:
            return connect_failure(error)
        try:
            if connection.getsockname() == connection.getpeername():
                return "refused", "Connection refused"  # TCP lets a socket connect to itself
            client = RawStoreClient(connection)
            if not self._agent_store and client.get(OWNER_KEY) is None:
                return "other-store", "it answers a c10d ping, but this run did not start it"
            client.set_timeout(_REQUEST_SECONDS)
            self._client = client
            return "ok", ""
        except TimeoutError:
            return "silent", f"no reply to a c10d ping in {_ATTEMPT_SECONDS:.0f} s"
        except WrongReplyError as error:
            return "not-a-store", str(error)
        except OSError as error:
            return "closes", error.strerror or str(error)
        finally:
            if not self._client:
                connection.close()


def connect_failure(error: OSError) -> tuple[str, str]:
    if isinstance(error, TimeoutError):
        return "dropped", "no answer to a TCP connection request"
    states = {errno.ECONNREFUSED: "refused", errno.ECONNRESET: "closes"}
    return states.get(error.errno or 0, "unreachable"), error.strerror or str(error)


def _holder(port: int) -> str | None:
    """Names the process but not its arguments, which can hold secrets."""
    try:
        for connection in psutil.net_connections("tcp"):
            if connection.laddr and connection.laddr.port == port and connection.pid:
                return f"{psutil.Process(connection.pid).name()} (pid {connection.pid})"
    except psutil.Error:
        pass
    return None
