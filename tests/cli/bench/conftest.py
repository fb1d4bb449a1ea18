import json
import multiprocessing
import os
import socket
import subprocess
import sys
from dataclasses import dataclass

import psutil
import pytest

from commcheck.testing._launch import launch

PRELOAD = [
    f"commcheck._cli.{name}" for name in ("main", "bench.launch.processes", "bench.launch.rank")
]


@dataclass
class Run:
    statuses: list
    outputs: list
    report: dict | None

    @property
    def output(self):
        return "".join(self.outputs)

    def blamed(self):
        assert self.report, self.output
        return [(finding["kind"], finding["ranks"]) for finding in self.report["findings"]]


@pytest.fixture
def bench(tmp_path):
    """Runs the command on forked ranks, which spares each the import of torch.

    `prepare(rank)` runs in the rank first, to plant a fault or change its environment.
    """

    def run(arguments, ranks=2, prepare=None, network=None, rank_0_hosts_store=False):
        report = tmp_path / "report.json"
        report.unlink(missing_ok=True)
        argv = [*arguments.split(), "-J", str(report)]

        environment = {}
        if rank_0_hosts_store:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            environment = {"MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "False"}

        def command(rank):
            from commcheck._cli.bench.launch import watchdog
            from commcheck._cli.main import main

            watchdog._TICK_SECONDS = 0.05
            log = os.open(tmp_path / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log, stream.fileno())
            os.environ.update(environment)
            extra = (prepare and prepare(rank)) or []
            sys.exit(main(["bench", *argv, *extra]))

        def rank_main(rank):
            # A process of its own, because a failed run ends with os._exit.
            process = multiprocessing.get_context("fork").Process(target=command, args=(rank,))
            process.start()
            while process.is_alive():
                frozen = psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
                if frozen and len(list(tmp_path.glob("*.left"))) == ranks - 1:
                    process.kill()
                process.join(0.05)
            (tmp_path / f"{rank}.left").touch()
            return process.exitcode

        for marker in tmp_path.glob("*.left"):
            marker.unlink()
        options = {"preload": PRELOAD, "timeout": 90}
        statuses = (network.run if network else launch)(rank_main, ranks, init=False, **options)
        outputs = [(tmp_path / f"{rank}.log").read_text() for rank in range(ranks)]
        return Run(statuses, outputs, json.loads(report.read_text()) if report.exists() else None)

    return run


@pytest.fixture
def start():
    """Starts a real command in a session of its own, and ends whatever is left of it."""
    processes = []

    def popen(*command, **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        arguments = [str(word) for word in command]
        processes.append(subprocess.Popen(arguments, start_new_session=True, **streams | options))
        return processes[-1]

    yield popen
    for process in processes:
        with process:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
                process.kill()
