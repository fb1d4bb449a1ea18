"""Waits until another rank's file is visible here."""

import contextlib
import os
import time
from collections.abc import Callable


def run(emit: Callable[..., None], path: str) -> None:
    while not os.path.exists(path):
        time.sleep(0.1)
        # Opening the directory makes NFS drop its cached "no such file".
        with contextlib.suppress(OSError):
            os.scandir(os.path.dirname(path)).close()
    emit(seen=True)
