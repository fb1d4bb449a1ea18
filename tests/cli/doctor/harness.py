"""Starts real doctors, and builds facts for the checks."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import dataclass

from commcheck._cli.doctor.checks import run_checks
from commcheck._cli.doctor.facts import JobFacts
from commcheck._cli.doctor.launch import identity

COMMAND = [sys.executable, "-m", "commcheck", "doctor"]
DEADLINE = 120


def clean_environment(**variables):
    names = ("CUDA_VISIBLE_DEVICES", "HOME", "PYTHONPATH", "RES_OPTIONS")
    kept = {name: os.environ[name] for name in names if name in os.environ}
    return kept | {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"} | strings(variables)


def strings(variables):
    return {name: str(value) for name, value in variables.items()}


def rank_variables(rank, size, port, address="127.0.0.1", **more):
    return {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": address, "MASTER_PORT": port} | more


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    @property
    def report(self):
        assert self.stdout, self.stderr
        return json.loads(self.stdout)

    def all(self, check):
        return [finding for finding in self.report["findings"] if finding["check"] == check]

    def one(self, check):
        assert len(self.all(check)) == 1, json.dumps(self.report["findings"], indent=1)
        return self.all(check)[0]

    def problems(self):
        return {found["check"] for found in self.report["findings"] if found["severity"] != "note"}


class Doctor(subprocess.Popen):
    def result(self):
        output = self.communicate(timeout=DEADLINE)
        return Result(self.returncode, *output)


def words(finding):
    return "\n".join([finding["message"], *finding["evidence"], finding["fix"]])


def member(rank=0, size=1, host="node-a", environ=None, **sections):
    """Facts as a rank would post them. `environ` replaces the usual launcher variables."""
    facts = identity(strings(rank_variables(rank, size, 29500) if environ is None else environ))
    return facts | {"host": host, "network_id": host} | sections


def check(*members, prefix="", backend="auto", merged=True):
    findings = run_checks(JobFacts(list(members), merged, backend))
    return [finding for finding in findings if finding.check.startswith(prefix)]


def verdicts(findings):
    return [(finding.check, finding.severity) for finding in findings]
