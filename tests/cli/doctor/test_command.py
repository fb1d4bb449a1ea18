"""The command as a whole: healthy runs, usage, deadlines, secrets and what it leaves behind."""

import json
import os
import re
import signal
import string
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import commcheck._cli.doctor
from cli.doctor.harness import DEADLINE, clean_environment, free_port, words
from commcheck._cli.doctor.options import parse_options
from commcheck._cli.doctor.redact import redact
from waiting import has_ended, wait_for


def test_a_healthy_machine_gets_no_warning(doctor, tmp_path):
    result = doctor("--dir", ".", "--import", "json,ssl", torch=None, json=False).result()
    assert result.status == 0, result.stdout
    assert "all_reduce on gloo: passed\nNo problem found" in result.stdout
    assert "WARNING" not in result.stdout
    assert "libssl" in result.stdout
    assert result.stderr == ""
    assert os.listdir(tmp_path) == []


def test_under_torchrun_one_report_comes_from_rank_0(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    done = subprocess.run(
        [*launcher, "-m", "commcheck", "doctor", "--json", "--backend=gloo", f"--dir={tmp_path}"],
        env=clean_environment(),
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report.pop("seconds") > 0
    (host,) = report.pop("hosts")
    assert host["ranks"] == [0, 1]
    assert host["versions"]["Python"] == sys.version.split()[0]
    assert [found for found in report.pop("findings") if found["severity"] != "note"] == []
    assert report == {
        "version": 1,
        "ok": True,
        "merged": True,
        "world_size": 2,
        "backend": "gloo",
        "collectives": "passed",
    }


def test_a_backend_that_cannot_start_fails_the_final_run(doctor):
    result = doctor("--backend=gloo", torch=None, GLOO_DEVICE_TRANSPORT="pigeon").result()
    assert (result.status, result.report["collectives"]) == (1, "failed")
    assert "the rendezvous on gloo raised" in result.one("collectives.failed")["message"]


def test_the_parent_imports_neither_torch_nor_numpy(doctor, tmp_path):
    """It would die with the stand-ins, and print nothing."""
    (tmp_path / "numpy.py").write_text("import os; os.abort()")
    crashing = "import os, sys; print('bad build', file=sys.stderr); os.abort()"
    assert doctor("--help", torch=crashing).result().status == 0
    result = doctor(torch=crashing).result()
    assert result.status == 1
    assert result.problems() == {"torch.import"}
    assert "import torch crashed with SIGABRT\nbad build" in words(result.one("torch.import"))
    assert result.report["collectives"] == "skipped"


def test_a_python_without_memfd_create_as_condas_is(doctor, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; vars(os).pop('memfd_create', None)")
    assert doctor(PYTHONPATH=tmp_path).result().problems() == {"torch.import"}


def test_a_hang_in_torch_is_reported_with_its_stack(doctor, tmp_path):
    hang = "import time\nopen('hung', 'w').close(); time.sleep(1000)"
    process = doctor(torch=hang, expire_at="SIGUSR2")
    wait_for((tmp_path / "hung").exists)
    process.send_signal(signal.SIGUSR2)
    result = process.result()
    assert "import torch did not finish" in words(result.one("torch.import"))
    assert 'torch.py", line 2' in words(result.one("torch.import"))
    assert not result.all("run.incomplete")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_nothing_behind(doctor, tmp_path, number):
    shared = tmp_path / "shared"
    shared.mkdir()
    (tmp_path / "stuck.py").write_text("open('started', 'w').close()\nimport time; time.sleep(999)")
    process = doctor("--dir", shared, "--import", "stuck")
    wait_for(lambda: os.listdir(shared) and (tmp_path / "started").exists())
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    result = process.result()
    wait_for(lambda: all(map(has_ended, children)))
    assert os.listdir(shared) == []
    if number != signal.SIGKILL:
        assert result.status == 1
        assert number.name in words(result.one("run.incomplete"))


def test_secrets_and_control_characters_are_not_printed(doctor, tmp_path):
    (tmp_path / "leaky.py").write_text(
        "import os\nraise RuntimeError('\\x1b[2J https://me:hunter2@db/x?sig=abc123 ' "
        "+ os.environ['WANDB_API_KEY'])"
    )
    variables = {"WANDB_API_KEY": "0123secret4567", "COMMCHECK_HOST_ID": "nœud\nFAILURE"}
    result = doctor("--import", "leaky", json=False, PYTHONIOENCODING="ascii", **variables).result()
    assert "rank 0 on n\\u0153ud\\nFAILURE\n" in result.stdout
    assert "\\x1b[2J https://(hidden)@db/x?(hidden) (hidden)" in result.stdout
    assert "0123secret4567" not in result.stdout + result.stderr


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.text("ghijkXYZ+/", min_size=6),
    st.text(string.printable, max_size=1200),
    st.text(string.printable),
)
def test_a_secret_is_hidden_wherever_it_stands(secret, before, after):
    cleaned = redact({"output": [before + secret + after]}, {"HF_TOKEN": secret})
    assert secret not in cleaned["output"][0]


@pytest.mark.parametrize("name", ["DEPLOY_KEY", "GITHUB_PAT", "MYSQL_PWD", "SSH_PASSPHRASE"])
def test_a_secret_of_several_lines_is_hidden_in_each(name):
    lines = ["bad key -----BEGIN-----", "MIIEvQIBADAN", "/home/me"]
    environ = {name: "-----BEGIN-----\r\nMIIEvQIBADAN\r\n", "PWD": "/home/me"}
    assert redact(lines, environ) == ["bad key (hidden)", "(hidden)", "/home/me"]


def test_addresses_survive_redaction():
    facts = {"address": "10.0.0.1", "state": "refused"}
    assert redact(facts, {"AUTH_HOST": "10.0.0.1", "AUTH_MODE": "refused"}) == facts


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--timeout", "0"], "more than 0"),
        (["--timeout", "soon"], "not a duration"),
        (["--timeout", "9d"], "at most one day"),
        (["--import", "scikit-learn"], "not a module name"),
        (["--import", "os; print(1)"], "not a module name"),
        (["--dir", ""], "empty"),
        (["--backend", "mpi"], "invalid choice"),
        (["--jsn"], "unrecognized"),
    ],
)
def test_bad_usage_exits_2_with_the_cause(arguments, cause, capsys):
    with pytest.raises(SystemExit) as stop:
        commcheck._cli.doctor.main(arguments)
    assert stop.value.code == 2
    assert cause in capsys.readouterr().err


def test_options_as_people_type_them():
    options = parse_options(["--import=a, b", "--import=c.d,a", "--timeout=1m", "--local-rank=1"])
    assert (options.modules, options.timeout) == (["a", "b", "c.d"], 60)
    options = parse_options(["--dir=~/runs", "--backend", " Gloo", "--json\r"])
    assert options.directories == [str(Path.home() / "runs")]
    assert (options.backend, options.json) == ("gloo", True)


def test_the_manual_lists_every_check():
    source = "".join(
        path.read_text() for path in Path(commcheck._cli.doctor.__file__).parent.rglob("*.py")
    )
    areas = "launcher|ranks|master|network|gpu|resources|environment|import|hosts|dir|run|torch"
    names = set(re.findall(rf'"((?:{areas}|collectives)\.[a-z-]+)"', source)) - {"torch.cuda"}
    manual = (Path(__file__).parents[3] / "docs" / "doctor.md").read_text()
    assert len(names) > 30
    assert [name for name in names if f"`{name}`" not in manual] == []


@pytest.mark.parametrize(("redirection", "status"), [("| true", 0), (">&-", 1)])
def test_a_report_that_nobody_reads_still_gives_its_verdict(redirection, status, tmp_path):
    if status:
        (tmp_path / "torch.py").write_text("raise ImportError")
    script = f'set -o pipefail; "$0" -m commcheck doctor --timeout 150 {redirection}'
    done = subprocess.run(
        ["bash", "-c", script, sys.executable],
        env=clean_environment(PYTHONPATH=tmp_path),
        timeout=DEADLINE,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (status, "")
