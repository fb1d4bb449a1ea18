"""One call's work on a GPU. Any CUDA or NCCL call can block, so all of them run in jobs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar, cast

from commcheck._base import log
from commcheck._base.text import name_exception
from commcheck._buffers.cuda import Gpu, wait_for_gpu
from commcheck._comm import Call, TransferFailed, total
from commcheck._transport.gpu.prompt_job import PromptJob

T = TypeVar("T")

# A round that gives every rank the sum of all ranks' notes, as `total` reads it.
Meet: TypeAlias = Callable[[bytes], Sequence[bytes]]

# A rank whose GPU needs longer goes to the round without it, and all pay for one more round.
_PROMPT = 0.05


class _Abandoned(Exception):
    """The call has ended without its job."""


class Lane:
    """Jobs run on the caller's device and stream, and stop once the caller has left the context."""

    def __init__(self, call: Call, gpu: Gpu) -> None:
        self.gpu = gpu
        self.call = call
        self._abandoned = False
        self._launched = False  # a collective
        self._awaited = ""  # the work that the job is polling for
        # Not left in the job: its traceback would tie GPU memory into a cycle with the job.
        self._failure: Exception | None = None

    def __enter__(self) -> Lane:
        return self

    def __exit__(self, *_: object) -> None:
        self._abandoned, self._failure = True, None

    def prepare(self, work: Callable[[], T], meet: Meet) -> T:
        """Runs `work` after all that the stream holds, and returns once every rank has done so.

        A failure or a hung GPU is thus pinned on its own rank, before any rank launches a transfer.
        """

        def after_earlier_work() -> T:
            self.drain("work queued before this call")
            return work()

        job = self._job(after_earlier_work)
        if ready := job.wait(min(_PROMPT, self.call.remaining)):
            self._raise_failure()
        if total(meet(bytes([not ready]))):
            self._follow(job.wait)
            self._raise_failure()
            self.call.step("prepare")
        return job.result()

    def run(self, work: Callable[[], T]) -> T:
        """Runs this rank's part in a transfer. The others cannot go on if it fails."""
        job = self._job(work)

        def finished(seconds: float) -> bool:
            ended = job.wait(seconds)
            if ended and self._failure is not None:
                raise TransferFailed(name_exception(self._failure))
            return ended

        try:
            self._follow(finished)
        except BaseException as error:
            # A `finally` that destroys the group would block before the traceback is printed.
            if self._launched:
                log.warn(
                    f"commcheck: rank {self.call.comm.rank} leaves an NCCL transfer unfinished, "
                    f"so destroy_process_group and waiting for GPU {self.gpu.device} may block: "
                    f"{type(error).__name__}: {error}"
                )
            raise
        return job.result()

    def wait(self, done: Callable[[], bool], what: str) -> None:
        """In a job: polls until the GPU has finished `what`."""

        def done_and_wanted() -> bool:
            self._require_caller()
            return done()

        self._awaited = what
        wait_for_gpu(done_and_wanted, self.gpu.device, None)
        self._awaited = ""

    def drain(self, what: str) -> None:
        """In a job: polls until the stream is empty."""
        self.wait(self.gpu.library.mark(self.gpu.device), what)

    def before_collective(self) -> None:
        self._require_caller()
        self._launched = True

    def _require_caller(self) -> None:
        """In a job: ends it if the call is over, so that it queues nothing among later work."""
        if self._abandoned:
            raise _Abandoned

    def _job(self, work: Callable[[], T]) -> PromptJob[T]:
        library, device, stream = self.gpu

        def on_stream() -> T:
            try:
                with library.on_stream(device, stream):
                    return work()
            except Exception as error:
                self._failure = None if self._abandoned else error
                return cast(T, None)

        return PromptJob(on_stream)

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _follow(self, finished: Callable[[float], bool]) -> None:
        def finished_or_noted(seconds: float) -> bool:
            if finished(seconds):
                return True
            self.call.moving = self._whereabouts()
            return False

        self.call.move(f"moving data on GPU {self.gpu.device}", finished_or_noted)

    def _whereabouts(self) -> str:
        if awaited := self._awaited:
            return f"waiting for GPU {self.gpu.device} (the GPU, not Python, is stuck in {awaited})"
        return f"waiting for CUDA or NCCL on GPU {self.gpu.device} (a call has not returned)"
