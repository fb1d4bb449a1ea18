"""Writes a small file in a directory, and keeps it until doctor ends for other ranks to find."""

import errno
import os
import shutil
import signal
import sys
from collections.abc import Callable


def run(emit: Callable[..., None], path: str, name: str) -> None:
    emit(step=f"writing to {path}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    marker = os.path.join(path, name)
    try:
        emit(free=shutil.disk_usage(path).free)
        with open(marker, "xb", buffering=0) as file:
            try:
                file.write(os.urandom(4096))
                os.fsync(file.fileno())
                file.close()
                emit(written=True)
                while True:
                    signal.pause()
            finally:
                os.unlink(marker)
    except OSError as error:
        kinds = {
            errno.ENOENT: "missing",
            errno.ENOTDIR: "missing",
            errno.ENOSPC: "full",
            errno.EDQUOT: "full",
        }
        emit(problem=kinds.get(error.errno or 0, "unwritable"), error=error.strerror)
