"""Bounds the default folder of reports, which a job that restarts all night would fill."""

import contextlib
import os
import re
import stat
from pathlib import Path

from commcheck._status.job import files
from commcheck._status.job_id import JOB_ID

KEPT_FIRST = 10  # the first failure is often the cause of the later ones
KEPT_LAST = 90

_SAVED = re.compile(r"(rank-\d+|verdict)\.json")
_DRAFT = re.compile(rf"\.{_SAVED.pattern}\.[0-9a-f]{{8}}")  # of a rank that died as it wrote


def prune(root: Path) -> None:
    """Removes this user's jobs in between. A folder that holds anything else is left whole."""
    with contextlib.suppress(OSError):
        jobs = sorted(filter(_is_job, root.iterdir()), key=lambda each: each.lstat().st_mtime)
        for folder in jobs[KEPT_FIRST:-KEPT_LAST]:
            with contextlib.suppress(OSError):
                if all(map(_is_own, paths := list(folder.iterdir()))):
                    files.remove(*paths)
                    folder.rmdir()


def _is_job(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if JOB_ID.fullmatch(path.name):
            facts = path.lstat()
            return stat.S_ISDIR(facts.st_mode) and facts.st_uid == os.geteuid()
    return False


def _is_own(path: Path) -> bool:
    return bool(
        _DRAFT.fullmatch(path.name) or (_SAVED.fullmatch(path.name) and files.is_record(path))
    )
