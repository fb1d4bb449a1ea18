"""A temporary directory that every rank has proved it shares."""

import contextlib
import functools
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from commcheck._base import CommCheckError, Future, Timeout, log, name_exception, timings
from commcheck._comm import Call
from commcheck._ops.directories.shared_dir import prove_shared, work_together
from commcheck._torch import untraced
from commcheck._transport import broadcast_message

# Each checked call that a rank still makes in its block costs the ranks that have left an attempt.
_ATTEMPTS_TO_LEAVE = 32


def shared_tmpdir(
    parent: "str | os.PathLike[Any] | None" = None,
    *,
    group: Any = None,
    timeout: Timeout = None,
    tag: str | int | None = None,
) -> contextlib.AbstractContextManager[Path]:
    """A context with a new, empty directory that every rank sees and can write to.

    It is in `parent`, or else in the working directory of the group's first rank, and is removed
    once all ranks have left the block. `timeout` applies to entering and to leaving.
    """
    return _Untraced(_shared_tmpdir(parent, group, timeout, tag))


class _Untraced:
    """contextlib's own methods serve every context, so torch.compile must go on tracing them."""

    def __init__(self, context: contextlib.AbstractContextManager[Path]) -> None:
        self._context = context

    @untraced
    def __enter__(self) -> Path:
        return self._context.__enter__()

    @untraced
    def __exit__(self, *error: Any) -> bool | None:
        return self._context.__exit__(*error)


@contextlib.contextmanager
def _shared_tmpdir(
    parent: "str | os.PathLike[Any] | None", group: Any, timeout: Timeout, tag: str | int | None
) -> Iterator[Path]:
    created: list[Path] = []
    try:
        with Call("shared_tmpdir", group, timeout, tag) as call:
            path = _agree_on_path(call, parent)
            prove_shared(call, path, created)
    except BaseException:
        if created:
            Future(lambda: _remove(path)).wait(timings.remove_directory)
        raise

    if call.comm.size == 1:
        try:
            yield path
        finally:
            _remove(path)
        return

    leaving = functools.partial(Call, f"shared_tmpdir [leaving {path.name}]", group, timeout, tag)
    try:
        yield path
    except BaseException as error:
        traceback = error.__traceback__
        with contextlib.suppress(Exception):
            _leave(leaving, path, error)
        error.__traceback__ = traceback
        raise
    _leave(leaving, path, None)


def _agree_on_path(call: Call, parent: "str | os.PathLike[Any] | None") -> Path:
    """Ranks that name a parent look in their own, which may be another mount of the same."""
    if not isinstance(parent, str | bytes | os.PathLike | None):
        raise TypeError(f"parent must be a path or None, not {type(parent).__name__}")
    own = Path(os.fsdecode(parent or "")).expanduser()
    proposal = None
    if call.comm.group_rank == 0:
        proposal = [os.fsencode(own.absolute() / f"commcheck-{uuid.uuid4().hex}")]
    path = Path(os.fsdecode(bytes(broadcast_message(call, 0, proposal)[0])))
    return path if parent is None else own.absolute() / path.name


def _leave(leaving: Callable[[], Call], path: Path, failure: BaseException | None) -> None:
    """Meets the others until a round shows that all have left. Raises the first error on the way.

    A `failure` takes the place of the first round, whichever checked call that is to the others.
    """
    first: CommCheckError | None = None
    left = False
    try:
        for _ in range(_ATTEMPTS_TO_LEAVE):
            try:
                with leaving() as call:
                    if call.comm.size == 1:
                        raise RuntimeError("the process group was destroyed inside shared_tmpdir")
                    if failure is not None and first is None:
                        raise _as_posted(failure)
                    call.agree()
                    left = True
                    work_together(call, "remove", lambda: _remove(path), call.comm.group_rank == 0)
                break
            except CommCheckError as error:
                first = first or error
                if left or not error.group_usable:
                    break
    finally:
        if not left:
            log.warn(f"commcheck: {path} is kept, since some ranks may still use it")
    if first is not None:
        raise first


def _as_posted(failure: BaseException) -> BaseException:
    """A Call posts only an Exception. After Ctrl-C it leaves the group, and does not wait."""
    if isinstance(failure, Exception | KeyboardInterrupt):
        return failure
    return RuntimeError(name_exception(failure)).with_traceback(failure.__traceback__)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    if os.path.lexists(path):
        log.warn(f"commcheck: {path} could not be removed")
