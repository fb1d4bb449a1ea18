"""Writes a file that the user has asked for."""

import shutil
import uuid
from pathlib import Path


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
