import socket
import subprocess

import pytest

from cli.doctor.harness import COMMAND, Doctor, clean_environment


@pytest.fixture
def doctor(tmp_path):
    """Starts `commcheck doctor --json` in `tmp_path`.

    With `torch="..."`, that source stands in for torch. By default it raises at once, which saves
    2 s a process where torch is beside the point. `torch=None` leaves the real one.
    """
    started = []

    def start(*arguments, torch="raise ImportError('no torch')", prefix=(), json=True, **variables):
        environment = clean_environment(**variables)
        if torch is not None:
            stand_in = tmp_path / f"torch-{len(started)}"
            stand_in.mkdir()
            (stand_in / "torch.py").write_text(torch)
            paths = [str(stand_in), *filter(None, [environment.get("PYTHONPATH")])]
            environment["PYTHONPATH"] = ":".join(paths)
        process = Doctor(
            [*map(str, [*prefix, *COMMAND, *arguments]), *(["--json"] if json else [])],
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
    import torch.distributed as dist

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, 1, True, master_listen_fd=listener.detach())
    yield store, {"port": port, "TORCHELASTIC_USE_AGENT_STORE": "True"}
