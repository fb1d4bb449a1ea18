"""The plugin and `run_ranks` as a user meets them: from pytest, or from a script."""

import os
import signal
import subprocess
import sys
import xml.etree.ElementTree as ElementTree

import psutil

from waiting import has_ended, wait_for

SUITE = """
import dataclasses, pickle, threading, time, unittest
import pytest

pytestmark = pytest.mark.ranks(2)

@dataclasses.dataclass
class Point:
    x: int

@pytest.fixture
def lock():
    return threading.Lock()

class TestMethods:
    @pytest.mark.parametrize("point", [Point(1)], ids=[""])
    def test_passes(self, rank, point, tmp_path):
        import torch.distributed as dist

        (tmp_path / str(rank)).touch()
        dist.barrier()
        assert len(list(tmp_path.iterdir())) == 2
        assert pickle.loads(pickle.dumps(point)) == Point(1)
        with pytest.raises(ZeroDivisionError):
            1 / 0

def test_fails(rank):
    print("seen only here")
    assert [rank] == [0]

def test_skips():
    pytest.skip("not today")

def test_xfails():
    pytest.xfail("known")

@pytest.mark.xfail(raises=KeyError, strict=True)
def test_xfails_by_marker():
    raise KeyError

def test_does_not_raise():
    with pytest.raises(KeyError):
        pass

def test_unpicklable(lock):
    pass

@pytest.mark.ranks
def test_no_size():
    pass

class Old(unittest.TestCase):
    def test_unittest(self):
        pass
"""

EXPECTED = {
    "test_passes[]": (None, ""),
    "test_fails": ("failure", "rank 1 raised AssertionError: assert [1] == [0]"),
    "test_skips": ("skipped", "not today"),
    "test_xfails": ("skipped", "known"),
    "test_xfails_by_marker": ("skipped", ""),
    "test_does_not_raise": ("failure", "DID NOT RAISE"),
    "test_unpicklable": ("failure", "the argument `lock` cannot be sent"),
    "test_no_size": ("failure", "say how many ranks"),
    "test_unmarked": ("failure", "needs @pytest.mark.ranks"),
    "test_unittest": ("error", "call run_ranks instead"),
}


IN_A_PACKAGE = """
import pytest
from .helper import check

@pytest.mark.ranks(1)
def test_it(rank):
    with pytest.raises(AssertionError, match="assert 0 == 5"):
        assert rank == 5
    assert check() == __package__
"""

# One process runs pytest three times, so that the fork server starts only once.
THREE_RUNS = """
import sys, pytest

def run(mode, *options):
    return pytest.main(["-p", "commcheck.testing._plugin", "--import-mode", mode, *options])

run("importlib", "--junitxml=report.xml", "-ojunit_logging=system-out", "my tests", "test_other.py")
for mode in ("prepend", "append"):
    assert run(mode, mode) == 0
assert "torch" not in sys.modules
"""


def test_a_users_suite_in_each_import_mode_and_with_no_torch_in_pytest(tmp_path):
    (tmp_path / "my tests").mkdir()
    (tmp_path / "my tests" / "test_suite.py").write_text(SUITE)
    (tmp_path / "test_other.py").write_text("def test_unmarked(rank): pass")
    for mode in ("prepend", "append"):
        (package := tmp_path / mode / f"{mode}_package").mkdir(parents=True)
        (package / "__init__.py").touch()
        (package / "helper.py").write_text("def check(): return __package__")
        (package / "test_it.py").write_text(IN_A_PACKAGE)
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-c", THREE_RUNS]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=150
    )
    assert done.returncode == 0, done.stdout + done.stderr
    cases = {c.get("name"): c for c in ElementTree.parse(tmp_path / "report.xml").iter("testcase")}
    assert cases.keys() == EXPECTED.keys(), done.stdout
    for name, (kind, message) in EXPECTED.items():
        verdicts = [child for child in cases[name] if child.tag != "system-out"]
        assert [verdict.tag for verdict in verdicts] == ([kind] if kind else []), done.stdout
        assert all(message in verdict.get("message") for verdict in verdicts), done.stdout
        printed = "[rank 1] seen only here" in cases[name].findtext("system-out", "")
        assert printed == (name == "test_fails")


SCRIPT = """
import os, pickle, signal, time
from commcheck.testing import run_ranks

class Point:
    pass

def hang(rank):
    print("pid", os.getpid())
    if rank:
        os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(100)

signal.signal(signal.SIGINT, signal.default_int_handler)
[point] = run_ranks(lambda rank: pickle.loads(pickle.dumps(Point())), 1)
assert type(point) is Point
try:
    run_ranks(hang, 2)
except KeyboardInterrupt:
    print("interrupted", flush=True)
run_ranks(hang, 2)
"""


def test_a_script_leaves_nothing_on_ctrl_c_or_when_killed(tmp_path):
    command = [sys.executable, "-c", SCRIPT]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as script:
        try:
            lines = (line for line in script.stdout if "[Gloo]" not in line)
            ranks = [int(next(lines).split("pid")[1]) for _ in range(2)]
            script.send_signal(signal.SIGINT)
            assert next(lines) == "interrupted\n"
            assert not any(map(psutil.pid_exists, ranks))
            assert all(next(lines) for _ in range(2))
            family = psutil.Process(script.pid).children(recursive=True)
        finally:
            script.kill()
    assert len(family) == 5  # server, supervisor, store, two ranks
    wait_for(lambda: all(map(has_ended, family)))
    assert not list(tmp_path.glob("commcheck-*"))
