import subprocess
import sys
from pathlib import Path

import pytest

from cli.doctor.harness import COMMAND, Doctor, clean_environment

SKIP_AHEAD = Path(__file__).with_name("skip_ahead.py")


@pytest.fixture
def doctor(tmp_path):
    """Starts `commcheck doctor --json` in `tmp_path`.

    With `torch="..."`, that source stands in for torch. By default it raises at once, which saves
    2 s a process where torch is beside the point. `torch=None` leaves the real one.
    `expire_at` names an event of skip_ahead.py at which the time-out ends.
    """
    started = []

    def start(
        *arguments,
        torch="raise ImportError('no torch')",
        prefix=(),
        json=True,
        expire_at=None,
        **variables,
    ):
        environment = clean_environment(**variables)
        if torch is not None:
            stand_in = tmp_path / f"torch-{len(started)}"
            stand_in.mkdir()
            (stand_in / "torch.py").write_text(torch)
            paths = [str(stand_in), *filter(None, [environment.get("PYTHONPATH")])]
            environment["PYTHONPATH"] = ":".join(paths)
        command = [sys.executable, SKIP_AHEAD, expire_at, "doctor"] if expire_at else COMMAND
        process = Doctor(
            [*map(str, [*prefix, *command, *arguments]), *(["--json"] if json else [])],
            env=environment,
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with process:
            process.terminate()


@pytest.fixture
def agent_store():
    """A real TCPStore, and the variables by which torchrun says that its agent hosts it."""
    from commcheck.testing._store import serve_on

    store = serve_on()
    return store, {"port": store.port, "TORCHELASTIC_USE_AGENT_STORE": "True"}
