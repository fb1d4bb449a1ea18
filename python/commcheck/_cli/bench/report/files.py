"""The files that a run reads and writes."""

import importlib.util
import os
import shutil
import uuid
from pathlib import Path

from commcheck._cli.bench.findings import USAGE, Abort
from commcheck._cli.bench.options import BenchOptions
from commcheck._cli.bench.report.baseline import Baseline, read_baseline


def check_files(options: BenchOptions) -> Baseline | None:
    """Refuses now what would otherwise fail after the run. Returns the baseline."""
    taken = {options.baseline.resolve(): "--baseline"} if options.baseline else {}
    for flag, path in (("-J", options.output_file), ("--html", options.html)):
        if path is None:
            continue
        target = path.resolve()
        if target in taken:
            raise Abort(USAGE, f"{flag} {path} would overwrite the file of {taken[target]}")
        taken[target] = flag
        if path.exists() and not path.is_file():
            raise Abort(USAGE, f"{flag} {path}: it is not a regular file")
        if not target.parent.is_dir():
            raise Abort(USAGE, f"{flag} {path}: the directory {target.parent} does not exist")
        if not all(os.access(part, os.W_OK) for part in (target.parent, target) if part.exists()):
            raise Abort(USAGE, f"{flag} {path}: it is not writable")
    if options.html and importlib.util.find_spec("matplotlib") is None:
        raise Abort(USAGE, "--html needs matplotlib: install it, or commcheck's `html` extra")
    return read_baseline(options.baseline) if options.baseline else None


def replace_file(path: Path, text: str) -> None:
    """Whenever the process dies, the file holds the old text or the new."""
    target = path.resolve()
    draft = target.with_name(f".commcheck-{uuid.uuid4().hex}")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
