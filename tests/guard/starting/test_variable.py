"""COMMCHECK_GUARD guards every Python process that inherits it, and harms none."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from _commcheck_startup import variable
from guard.launching import python

LOADED = """
import sys
print([name for name in sys.modules if name.split(".")[0] in ("commcheck", "numpy", "torch")])
"""

STARTS_A_CHILD = """
import subprocess, sys, torch
subprocess.run([sys.executable, "-c", "import torch"], check=True)
print("ran")
"""

# It asks for torch before it imports it, as many libraries do, and imports it on a thread.
LOADS_DATA = """
import importlib.util, json, os, sys, threading

assert importlib.util.find_spec("torch") and "torch" not in sys.modules
thread = threading.Thread(target=importlib.import_module, args=["torch.distributed"])
thread.start()
thread.join()
import torch, torch.distributed as dist
is_guarded = "commcheck._guard.intercept.install" in sys.modules
from commcheck._guard.model.modes import modes

class Threads(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return sum("commcheck" in each.name for each in threading._active.values())

if __name__ == "__main__":
    idle = len(sys._current_frames()) == 1
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=0, world_size=1)
    loaders = [
        torch.utils.data.DataLoader(Threads(), num_workers=1, multiprocessing_context=method)
        for method in ("fork", "spawn")
    ]
    in_workers = [int(batch) for loader in loaders for batch in loader]
    print(json.dumps([is_guarded, modes.strict, modes.data, idle, in_workers]))
"""

COMMAND = """
import contextlib, os, sys
from commcheck._cli.main import main

with contextlib.suppress(SystemExit):
    main([sys.argv[1], "--help"])
import torch
print("commcheck._guard" in sys.modules, "COMMCHECK_GUARD" in os.environ)
"""


@pytest.fixture
def quick_torch(tmp_path):
    """Real torch takes seconds to import, and these tests need only the import statement."""
    (tmp_path / "torch.py").touch()


@pytest.mark.parametrize(
    ("texts", "modes"),
    [
        (["", " ", "\r", "0", "off", "False", "NO\r\n"], None),
        (["1", " 1\r", "true", "On", "YES", '"1"'], set()),
        (["strict", "STRICT\r\n", "1,strict", "strict,"], {"strict"}),
        (["strict,data", " Data , strict\r", "strict data", "'strict,data'"], {"strict", "data"}),
    ],
)
def test_values_as_people_type_them(texts, modes, monkeypatch):
    for text in texts:
        monkeypatch.setenv("COMMCHECK_GUARD", text)
        assert variable.read() == modes, text


@pytest.mark.parametrize("text", ["stict", "2", "0,strict", "strict;data", "\udcff\x1b[2J"])
def test_a_bad_value_is_named_once_and_python_runs(text, tmp_path, quick_torch):
    done = python(tmp_path, "-c", STARTS_A_CHILD + LOADED, guard=text)
    assert (done.returncode, done.stdout) == (0, "ran\n['torch']\n")
    (message,) = done.stderr.splitlines()
    assert f"COMMCHECK_GUARD={text!r} is not one of 1, strict, data" in message


def test_a_bad_value_needs_no_standard_error(monkeypatch):
    monkeypatch.setenv("COMMCHECK_GUARD", "stict")
    subprocess.run(["sh", "-c", '"$0" -c pass 2>&-', sys.executable], check=True, timeout=60)


@pytest.mark.parametrize("text", [None, "0", "1", "strict,data"])
def test_nothing_is_loaded_or_printed_before_torch(text, tmp_path):
    done = python(tmp_path, "-W", "error", "-c", LOADED, guard=text)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[]\n", "")


def test_pip_is_undisturbed(tmp_path):
    plain, guarded = (python(tmp_path, "-m", "pip", "--version", guard=v) for v in (None, "1"))
    assert (guarded.returncode, guarded.stdout, guarded.stderr) == (0, plain.stdout, plain.stderr)


def test_the_guard_starts_with_torch_and_leaves_loader_workers_alone(tmp_path):
    (tmp_path / "job.py").write_text(LOADS_DATA)
    done = python(tmp_path, "job.py", guard="Strict, data\r")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [True, True, True, True, [0, 0]]


@pytest.mark.parametrize("command", ["bench", "doctor"])
def test_other_commands_run_unguarded(command, tmp_path, quick_torch):
    done = python(tmp_path, "-c", COMMAND, command, guard="1")
    assert (done.stdout.splitlines()[-1], done.stderr) == ("False False", "")


@pytest.mark.parametrize(
    ("prelude", "variables", "cause"),
    [
        ("import sys; sys.modules['commcheck._base.errors'] = None", {}, "commcheck._base.errors"),
        ("", {"COMMCHECK_TIMEOUT": "soon"}, "COMMCHECK_TIMEOUT"),
        ("", {}, "has no attribute 'distributed'"),
    ],
    ids=["broken install", "bad setting", "unknown torch"],
)
def test_a_guard_that_cannot_start_says_so_once(prelude, variables, cause, tmp_path, quick_torch):
    (tmp_path / "sitecustomize.py").write_text(prelude)
    done = python(tmp_path, "-c", STARTS_A_CHILD, guard="1", PYTHONPATH=".", **variables)
    assert (done.returncode, done.stdout) == (0, "ran\n")
    (message,) = done.stderr.splitlines()
    assert "runs unguarded" in message and cause in message


def test_broken_start_up_code_says_so_once(tmp_path):
    # Without `site`, the editable install's finder is absent too.
    program = """
import site, sys
for _ in range(2):
    site.addpackage(sys.argv[1], "commcheck-guard.pth", set())
print("ran")
"""
    done = python(tmp_path, "-S", "-c", program, Path(__file__).parents[3] / "python", guard="1")
    assert (done.returncode, done.stdout) == (0, "ran\n")
    (message,) = done.stderr.splitlines()
    assert "runs unguarded" in message and "_commcheck_startup" in message


def test_a_failed_import_of_torch_is_the_programs_own_and_may_be_repeated(tmp_path):
    (tmp_path / "torch.py").write_text("import os; os.environ['READY']")
    program = """
import os, sys
try:
    import torch
except KeyError:
    print("commcheck" in sys.modules)
os.environ["READY"] = "1"
import torch
print("commcheck" in sys.modules)
"""
    assert python(tmp_path, "-c", program, guard="1").stdout == "False\nTrue\n"
