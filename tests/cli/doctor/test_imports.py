"""`--import`, on real modules and native libraries."""

import shutil
import subprocess

import pytest

from cli.doctor.harness import words

# Like protobuf, each copy aborts if it finds its descriptors already registered.
REGISTRY = """
#include <stdio.h>
#include <stdlib.h>
__attribute__((constructor)) static void enrol(void) {
  if (getenv("ENROLLED")) { fputs("File already exists in database\\n", stderr); abort(); }
  setenv("ENROLLED", "1", 1);
}
"""
DRIVER = """
static int started;
int cuInit(int flags) { started = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return started ? 0 : 3; }
"""


@pytest.fixture
def package(tmp_path):
    """Makes an importable package that loads a native library."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")

    def make(name, library, source="int nothing;", then=""):
        root = tmp_path / "site-packages" / name
        root.mkdir(parents=True)
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", root / library]
        subprocess.run(command, input=source, text=True, check=True, timeout=60)
        loader = f"import ctypes\nlibrary = ctypes.CDLL({str(root / library)!r})\n{then}"
        (root / "__init__.py").write_text(loader)
        return root.parent

    return make


def test_two_copies_of_protobuf(doctor, package):
    package("trainer", "libprotobuf.so.23", REGISTRY)
    path = package("exporter", "libprotobuf.so.32", REGISTRY)
    modules = ["json", "trainer", "csv", "decimal", "exporter", "no_such_module"]
    result = doctor("--import", *modules, PYTHONPATH=path).result()
    crash = result.one("import.crash")
    assert crash["message"] == "import exporter crashed with SIGABRT after import trainer"
    assert "File already exists in database" in crash["evidence"]
    copies = words(result.one("import.duplicate-library"))
    assert "libprotobuf.so.23 (package trainer), loaded by import trainer" in copies
    assert "libprotobuf.so.32 (package exporter), loaded by import exporter" in copies
    assert "No module named 'no_such_module'" in result.one("import.error")["message"]


def test_private_copies_are_normal_and_cuda_at_import_is_not(doctor, package):
    package("first", "libgomp.so.1")
    package("vendored", "libgomp-a34b3233.so.1")
    path = package("lazy", "libcuda.so.1", DRIVER)
    healthy = doctor("--import", "first", "vendored", "lazy", PYTHONPATH=path).result()
    assert healthy.problems() == {"torch.import"}

    package("intel", "libiomp5.so")
    package("eager", "libcuda.so.1", DRIVER, then="library.cuInit(0)")
    result = doctor("--import", "first", "eager", "intel", PYTHONPATH=path).result()
    assert "OpenMP" in result.one("import.duplicate-library")["message"]
    assert "import eager starts CUDA" in result.one("import.starts-cuda")["message"]


@pytest.mark.parametrize(
    ("order", "severity"), [("early,csv,late", "failure"), ("late,early", "warning")]
)
def test_a_crash_in_one_order_only(doctor, tmp_path, order, severity):
    (tmp_path / "early.py").write_text("")
    (tmp_path / "late.py").write_text("import os, sys\nif 'early' in sys.modules: os.abort()")
    crash = doctor("--import", order).result().one("import.crash")
    assert crash["severity"] == severity
    assert "python -c 'import early, late'" in words(crash)
    assert crash["fix"].endswith("which works: late, early.")


def test_a_hang_is_narrowed_down_and_a_slow_import_is_not_a_hang(doctor, tmp_path):
    (tmp_path / "holder.py").write_text("")
    (tmp_path / "waiter.py").write_text(
        "import sys, time\nwhile 'holder' in sys.modules: time.sleep(1)"
    )
    # Doctor asks for the stack of an import that it suspects, and the signal ends the pause.
    (tmp_path / "slow.py").write_text("import signal; signal.pause()")
    hung = doctor("--import", "csv", "holder", "waiter", expire_at="working order")
    slow = doctor("--import", "slow", expire_at="working order")
    hang = hung.result().one("import.hang")
    assert hang["message"] == "import waiter did not finish after import holder"
    assert 'waiter.py", line 2' in words(hang)
    assert slow.result().problems() == {"torch.import"}


def test_a_crash_at_exit(doctor, tmp_path):
    (tmp_path / "untidy.py").write_text("import atexit, os; atexit.register(os.abort)")
    crash = doctor("--import", "csv", "untidy", "decimal").result().one("import.crash")
    assert crash["message"] == "the interpreter's exit crashed with SIGABRT after import untidy"
