"""The stacks of a rank's DataLoader workers. One that is fetching a batch leaves its in a file."""

import contextlib
import functools
import os
import time
from pathlib import Path

from commcheck import _torch
from commcheck._base import NoThread, clip, main_frame, stacks, start_thread, timings
from commcheck._status.job import files

_MOST_SHOWN = 2


def follow(stem: Path | None) -> None:
    """Applies to the workers that this process starts from now on."""
    _torch.before_loader_workers(functools.partial(_start, stem) if stem else None)


def read_stacks(stem: Path) -> list[str]:
    """A line for each place. That of the worker which has stayed longest comes first."""
    found: list[tuple[float, str]] = []
    for path in stem.parent.glob(f"{stem.name}.worker*"):
        pid = path.suffix.removeprefix(".worker")
        with contextlib.suppress(OSError):
            if not os.path.exists(f"/proc/{pid}"):
                path.unlink()
            found.append((path.stat().st_mtime, path.read_text(errors="replace")))
    places = dict.fromkeys(stack for _, stack in sorted(found))
    return [f"its DataLoader worker is in {clip(stack, 600)}" for stack in places][:_MOST_SHOWN]


def _start(stem: Path) -> None:
    with contextlib.suppress(NoThread):
        start_thread(_publish, stem, os.getpid())


def _publish(stem: Path, pid: int) -> None:
    path, last = stem.with_suffix(f".worker{pid}"), ""
    while True:
        time.sleep(timings.record_interval / 2)
        stack = stacks.live_stack() if _torch.fetches_batch(main_frame()) else ""
        with contextlib.suppress(OSError):
            if stack and stack != last and stem.with_suffix(".json").exists():
                files.replace_privately(path, stack.encode(errors="replace"))
            elif last and not stack:
                path.unlink()
            last = stack
