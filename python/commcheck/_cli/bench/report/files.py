"""The files that a run reads and writes."""

import importlib.util
import os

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
