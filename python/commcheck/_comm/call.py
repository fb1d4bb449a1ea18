"""One checked call on one rank: its rounds, its deadline, and what its errors leave behind."""

from __future__ import annotations

import math
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from threading import get_ident
from types import TracebackType
from typing import Any, NoReturn

from commcheck._base import (
    CommCheckError,
    CorruptionError,
    Future,
    RankError,
    clock,
    hooks,
    log,
    name_exception,
    name_ranks,
    name_seconds,
    settings,
    stacks,
    timings,
)
from commcheck._comm.communicator import Communicator
from commcheck._comm.registry import communicator_of, communicators
from commcheck._native.host import log_call
from commcheck._protocol import (
    DAMAGE,
    GO,
    MAX_PAYLOAD,
    NOBODY,
    Verdict,
    as_tag,
    name_call,
    sign,
    sign_call,
)
from commcheck._status import findings, first_rank


def usual_timeout(limit: float) -> float:
    """Just under the group's own, so that the report comes before the backend ends the job."""
    return limit - min(limit / 10, 10.0)


def timeout_on_nccl(limit: float) -> float:
    """Past the group's own: ending the job sooner would keep the flight recorder from dumping."""
    return limit + min(limit / 2, timings.nccl_dump)


def usual_warn_after(timeout: float) -> float:
    return min(timings.warn_after, timeout / 2)


class Call:
    """A context in which this rank owes the others a round.

    An exception inside it is posted in place of that round, so that all ranks raise RankError.
    Whatever follows the last round therefore belongs outside.
    """

    # Most calls keep these, and the fastest calls cannot afford to set them.
    failure: BaseException | None = None
    cause: Exception | None = None  # what only this rank knows of an error that all raise
    moving = ""  # this rank's part in a running transfer
    waiting = False  # for other ranks, rather than busy with work of its own
    midway = False  # in a round or a transfer, so that no failure can be posted
    waited = 0.0  # in this round, while it was seen to be open
    _raised: CommCheckError | None = None
    warnings = 0  # so far
    _all_present = -math.inf  # when a round of this call last completed
    _bad_argument: Exception | None = None
    _timeout: float | None = None
    tag: str | int | None = None

    def __init__(
        self,
        name: str,
        group: Any,
        timeout: settings.Timeout,
        tag: str | int | None,
        private: Communicator | None = None,
    ) -> None:
        """A call in a `private` communicator stands outside the order of the group's calls."""
        if private is None:
            for hook in hooks.before_call:
                hook(name, group)
        self.started = clock.now()
        self.name = name
        self.site = stacks.public_call_site()
        self.thread = get_ident()
        comm = self.comm = private or communicator_of(group)
        try:
            if comm.settings is None:
                comm.settings = settings.read()
            if timeout is not None:
                self._timeout = settings.seconds(timeout)
            if tag is not None:
                self.tag = as_tag(tag)
        except (TypeError, ValueError) as error:
            self._bad_argument = error

    def __enter__(self) -> Call:
        comm = self.comm
        if (broken := comm.broken) is not None:
            text = f"{self.name}: the group takes no more checked calls after this error:\n{broken}"
            raise type(broken)(text, broken.ranks, False)
        if not comm.turn.acquire(False):
            text = f"{self.name}: rank {comm.rank} is already in a checked call on this group"
            raise CommCheckError(f"{text}; one thread at a time may use a group", [comm.rank])
        self.number = comm.calls = comm.calls + 1
        comm.active = self
        if not comm.is_private:
            log_call(self.number, comm.key, self.name, "", self.site)
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        comm = self.comm
        try:
            if error is None:
                comm.corruptions = 0
                comm.finished = (self.number, self.site, self.started, self.thread)
            elif error is not self._raised:
                self._share(error)
        finally:
            if error is not None:
                # A cycle would pin the frames.
                self.failure = self._raised = self._bad_argument = None
            comm.active = None
            comm.turn.release()

    @property
    def title(self) -> str:
        return name_call(self.name, self.number, self.tag)

    @property
    def warning_number(self) -> int:
        """Rises with each warning on the group. A call has at most two."""
        return 2 * self.number + self.warnings

    @property
    def is_active(self) -> bool:
        return self.comm.active is self

    @property
    def timeout(self) -> float:
        comm = self.comm
        usual = timeout_on_nccl if comm.on_nccl else usual_timeout
        return self._chosen_timeout() or usual(comm.group_timeout)

    @property
    def remaining(self) -> float:
        return self.started + self.timeout - clock.now()

    def group_rank_of(self, root: int | None, name: str) -> int:
        """The group rank of the global rank that the argument `name` gives."""
        if root is None:
            return 0
        if type(root) is not int:
            if isinstance(root, bool) or not hasattr(root, "__index__"):
                raise TypeError(f"{name} must be a global rank or None, not {type(root).__name__}")
            root = operator.index(root)
        group_rank = self.comm.group_ranks.get(root)
        if group_rank is None:
            raise ValueError(
                f"{name}={root} is not in the group, which has {name_ranks(self.comm.ranks)}"
            )
        return group_rank

    def agree(
        self,
        root: int | None = None,
        dtype: str | None = None,
        shape: tuple[int | str, ...] | None = None,
        payload: bytes = b"",
        source: int = NOBODY,
        device: str | None = None,
        op: str | None = None,
    ) -> Sequence[bytes]:
        """The call's first round. `root` and `source` are group ranks."""
        if self._bad_argument is not None:
            raise self._bad_argument
        comm = self.comm
        rank = None if root is None else comm.ranks[root]
        signature = sign_call(
            self.name, rank, self.tag, dtype, shape, comm.lost_verdict, device, op
        )
        comm.lost_verdict = False
        return self.meet(signature, payload, source)

    def step(self, name: str, payload: bytes = b"", source: int = NOBODY) -> Sequence[bytes]:
        """A further round. It returns once every rank has come this far without a failure."""
        return self.meet(sign_step(self.name, name, self.tag), payload, source)

    def meet(self, signature: bytes, payload: bytes, source: int) -> Sequence[bytes]:
        comm = self.comm
        self.waiting = True
        refusal = None if comm.hosts else comm.bootstrap(self)
        outcome = refusal or comm.rounds.meet(self, signature, payload, source)
        self.waiting = False
        self.note_all_present()
        if type(outcome) is not Verdict:
            return outcome  # type: ignore[return-value]
        if outcome.kind == GO:
            return outcome.payloads
        comm.lost_verdict = outcome.kind == DAMAGE
        self.fail(outcome.error())

    def note_all_present(self) -> None:
        self._all_present, self.waited = clock.now(), 0.0

    def wait(self, done: Callable[[float], bool]) -> bool:
        """Calls `done(seconds)` until it is true. Returns False when it is time to give up."""
        rounds, since = self.comm.rounds, clock.now() - self.waited
        while not done(max(0.0, min(timings.call_interval, self._time_left()))):
            if not rounds.closed():
                self.waited = clock.now() - since
            for hook in hooks.while_waiting:
                hook()
            self.comm.read_group_timeout()
            if rounds.closed() or rounds.gone():
                return False
            if self._time_left() <= 0:
                self.waited += timings.link_grace  # the others may wait on for that long
                return False
            if self._is_warning_due():
                self.warnings += 1
                rounds.warn(self)
        return True

    def move(self, part: str, done: Callable[[float], bool]) -> None:
        """Waits for this rank's `part` in a transfer. If that cannot end, all ranks give up."""
        self.moving, self.waiting = part, True
        try:
            finished = self.wait(done)
        except TransferFailed as error:
            self.moving, finished = f"{part} ({error})", False
        if not finished:
            self.fail(self.comm.rounds.abandon(self).error())
        self.moving, self.waiting, self.waited = "", False, 0.0

    def fail(self, error: CommCheckError) -> NoReturn:
        """Raises an error that every rank is raising at this point."""
        comm = self.comm
        if isinstance(error, CorruptionError):
            comm.corruptions += 1
            if comm.corruptions > 1 and comm.size > 1:
                error.args = (f"{error}\n  This is the second in a row: the group is unusable.",)
                error.group_usable = False
                comm.rounds.leave("gave up after two corrupt calls in a row")
        if not error.group_usable:
            comm.break_with(error)
        if not comm.is_private:
            findings.fault(error, comm.key, self.number)
        self._raised = error
        try:
            raise error from (self.failure if isinstance(error, RankError) else self.cause)
        finally:
            del error

    def log_delay(self, report: Verdict) -> None:
        if self.is_active and report.ranks:
            limit = "" if math.isinf(self.timeout) else f" for up to {name_seconds(self.timeout)}"
            first_rank.warn(self.comm.watcher, f"commcheck: still waiting{limit}: {report.message}")
            comm, number = weakref.ref(self.comm), self.number
            findings.stall(report, self.comm.key, number, lambda: _has_ended(comm(), number))

    def _log_failure(self, error: BaseException, told: threading.Event) -> None:
        """The others may be blocked in a plain collective, and never come to hear of it."""
        if not told.wait(timings.log_failure_after):
            text = f"commcheck: rank {self.comm.rank} failed in {self.title}"
            log.warn(f"{text}, and is waiting to tell the other ranks", error)

    def _time_left(self) -> float:
        for_round = self._all_present + timings.least_round - clock.now()
        return max(remaining := self.remaining, min(for_round, remaining + timings.overtime))

    def _chosen_timeout(self) -> float | None:
        chosen = self.comm.settings
        return self._timeout or (chosen.timeout if chosen else None)

    def _is_warning_due(self) -> bool:
        comm, chosen = self.comm, self.comm.settings
        if not self.warnings:
            after = (chosen and chosen.warn_after) or usual_warn_after(self.timeout)
            return clock.now() - self.started >= after
        if self.warnings > 1 or not comm.on_nccl or self._chosen_timeout():
            return False
        # The watchdog may end the job before this call can raise.
        return self.timeout - self.remaining >= usual_timeout(comm.group_timeout)

    def _share(self, error: BaseException) -> None:
        """Tells the other ranks of an exception on this one."""
        told = threading.Event()
        try:
            if isinstance(error, Exception) and not (self.waiting or self.midway):
                self.failure = error
                if self.comm.size > 1:
                    Future(lambda: self._log_failure(error, told), deferred=True)
                signature = sign(call=self.name, tag=self.tag, failed=name_exception(error))
                trace = stacks.users_traceback(error).encode(errors="backslashreplace")
                self.meet(signature, trace[-min(MAX_PAYLOAD, 2000) :], NOBODY)
        except BaseException as second:
            if second is not self._raised:
                self._leave(second)
            raise
        finally:
            told.set()
        self._leave(error)

    def _leave(self, error: BaseException) -> None:
        """This rank no longer knows which round the others are in."""
        self.comm.leave(f"left {self.title} with {name_exception(error)}")


class ResumedCall(Call):
    """Continues a native call, which holds the communicator's turn and will call `__exit__`."""

    overwritten = False  # as that of a `Reduction`

    def __init__(
        self,
        name: str,
        comm: Communicator,
        timeout: settings.Timeout,
        tag: str | int | None,
        site: bytes,
        started: float,
    ) -> None:
        super().__init__(name, None, timeout, tag, comm)
        self.site, self.started = site, started
        self.number = comm.calls = comm.calls + 1
        comm.active = self


def sign_step(call: str, step: str, tag: str | int | None) -> bytes:
    return sign_call(f"{call} [{step}]", None, tag, None, None, False)


def _has_ended(comm: Communicator | None, number: int) -> bool:
    return comm is None or comm.active is None or comm.calls != number


def own_call() -> Call | None:
    """The checked call that this thread is in, if it has other ranks."""
    calls = (comm.active for comm in list(communicators.values()) if comm.size > 1)
    return next((c for c in calls if isinstance(c, Call) and c.thread == get_ident()), None)


class TransferFailed(Exception):
    """The backend or the device reported an error in the middle of a transfer."""
