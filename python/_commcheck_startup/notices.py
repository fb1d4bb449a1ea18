"""Says why a program is unguarded, without `commcheck._base.log`, which may be what is broken."""

import os
import time

_SAID = "_COMMCHECK_GUARD_SAID"


def cannot_start(error: Exception) -> None:
    say_once(f"cannot start, so the program runs unguarded: {type(error).__name__}: {error}")


def torch_is_too_old(version: str) -> None:
    say_once(
        f"the dispatcher of torch {version} does not let it see collectives, so the program runs "
        "unguarded. It needs torch 2.4 or later. `commcheck status` and `commcheck report` still "
        "find a hang or a dead rank, and the checked calls do work here: use "
        "commcheck.safe_broadcast, safe_all_reduce, safe_barrier and the like in place of the "
        "plain ones, or with mmengine call commcheck.integrations.mmengine.install()."
    )


def say_once(text: str) -> None:
    """The environment tells children, such as ranks and DataLoader workers, what has been said."""
    said = ascii(text)[:1000]
    if os.environ.get(_SAID) == said:
        return
    os.environ[_SAID] = said
    line = f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] commcheck guard: {text}\n"
    try:  # noqa: SIM105 (contextlib is slow to import)
        os.write(2, line.encode(errors="backslashreplace"))
    except OSError:
        pass
