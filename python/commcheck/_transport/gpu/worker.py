"""One transfer's work on a GPU. Any CUDA or NCCL call can block, so all run on another thread."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

from commcheck._base import Future, log, name_exception
from commcheck._buffers.cuda import Gpu, wait_for_gpu
from commcheck._comm import Call, TransferFailed
from commcheck._protocol import TOTAL, total
from commcheck._transport.interface import Meet

T = TypeVar("T")

# A rank whose GPU needs longer goes to the round without it, and all pay for one more round.
_PROMPT_SECONDS = 0.05


class _Abandoned(Exception):
    """The call has ended without its worker."""


class GpuWorker:
    """Work runs on the caller's device and stream, and stops once the caller has given up."""

    def __init__(self, call: Call, gpu: Gpu) -> None:
        self.call, self.gpu = call, gpu
        self._abandoned = False
        self._launched = False  # a collective
        self._awaited = ""  # what the work is polling for
        # Not left in the future: its traceback would tie GPU memory into a cycle with that.
        self._failure: Exception | None = None

    def prepare(self, work: Callable[[], T], meet: Meet) -> T:
        """Runs `work` after all that the stream holds, and returns once every rank has done so.

        A failure or a hung GPU is thus pinned on its own rank, before any rank launches a transfer.
        """

        def after_earlier_work() -> T:
            self.drain("work queued before this call")
            return work()

        with self._running(after_earlier_work) as future:
            if ready := future.wait(min(_PROMPT_SECONDS, self.call.remaining)):
                self._raise_failure()
            if total(meet(bytes([not ready]), TOTAL)):
                self._follow(future.wait)
                self._raise_failure()
                self.call.step("prepare")
            return future.result()

    def run(self, work: Callable[[], T]) -> T:
        """Runs this rank's part in a transfer. The others cannot go on if it fails."""

        def finished(seconds: float) -> bool:
            ended = future.wait(seconds)
            if ended and self._failure is not None:
                raise TransferFailed(name_exception(self._failure))
            return ended

        with self._running(work) as future:
            self._follow(finished)
            return future.result()

    def wait(self, done: Callable[[], bool], what: str) -> None:
        """Within work: polls until the GPU has finished `what`."""

        def done_and_wanted() -> bool:
            self._require_caller()
            return done()

        self._awaited = what
        wait_for_gpu(done_and_wanted, self.gpu.device, None)
        self._awaited = ""

    def drain(self, what: str) -> None:
        """Within work: polls until the stream is empty."""
        self.wait(self.gpu.library.mark(self.gpu.device), what)

    def before_collective(self) -> None:
        self._require_caller()
        self._launched = True

    def _require_caller(self) -> None:
        """Ends the work if the call is over, so that it queues nothing among the program's."""
        if self._abandoned:
            raise _Abandoned

    @contextlib.contextmanager
    def _running(self, work: Callable[[], T]) -> Iterator[Future[T]]:
        library, device, stream = self.gpu

        def on_stream() -> T:
            try:
                with library.on_stream(device, stream):
                    return work()
            except Exception as error:
                self._failure = None if self._abandoned else error
                return cast(T, None)

        try:
            yield Future(on_stream)
        except BaseException as error:
            self._abandoned, self._failure = True, None
            # A `finally` that destroys the group would block before the traceback is printed.
            if self._launched:
                log.warn(
                    f"commcheck: rank {self.call.comm.rank} leaves an NCCL transfer unfinished, "
                    f"so destroy_process_group and waiting for GPU {device} may block: "
                    f"{type(error).__name__}: {error}"
                )
            raise

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _follow(self, finished: Callable[[float], bool]) -> None:
        def finished_or_noted(seconds: float) -> bool:
            if finished(seconds):
                return True
            self.call.moving = self._status()
            return False

        self.call.move(f"moving data on GPU {self.gpu.device}", finished_or_noted)

    def _status(self) -> str:
        if awaited := self._awaited:
            return f"waiting for GPU {self.gpu.device} (the GPU, not Python, is stuck in {awaited})"
        return f"waiting for CUDA or NCCL on GPU {self.gpu.device} (a call has not returned)"
