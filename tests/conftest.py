import compileall
import contextlib
import functools
import os
import re
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# torch looks up the name of every store connection. No test may ask, or wait for, a name server.
os.environ["RES_OPTIONS"] = "attempts:0"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    # The live records of the tests' jobs, killed ones included, go with the session.
    runtime = tempfile.TemporaryDirectory(prefix="commcheck-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(runtime.cleanup)
    os.environ["XDG_RUNTIME_DIR"] = runtime.name
    for name in ("COMMCHECK_DIR", "COMMCHECK_RUNTIME_DIR"):
        os.environ.pop(name, None)
    # Under PYTHONDONTWRITEBYTECODE, every rank and command would compile what it imports.
    for folder in ("python", "tests"):
        compileall.compile_dir(config.rootpath / folder, quiet=2, rx=re.compile(r"/test_\w+\.py$"))
    # mmengine imports yapf, whose first import writes a cache that another rank may read half done.
    with contextlib.suppress(ImportError):
        import yapf  # noqa: F401


@functools.cache
def has_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_collection_finish(session):
    # CUDA reads CUDA_VISIBLE_DEVICES once, which must not be while a test hides the GPUs.
    if any(item.get_closest_marker("gpu") for item in session.items):
        has_gpu()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        # A GPU runner that has lost its GPU must not turn green.
        give_up = pytest.fail if os.environ.get("COMMCHECK_TEST_REQUIRE_GPU") else pytest.skip
        give_up("needs a CUDA device, and torch finds none")


@pytest.fixture(autouse=True)
def gpus_only_for_gpu_tests(request, monkeypatch):
    """The commands and the frameworks take a GPU wherever they find one."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def emulator(monkeypatch):
    """A process that has not used a device yet, with CUDA emulated on the CPU."""
    from buffers.cuda_on_cpu.emulator import emulate

    yield from emulate(monkeypatch)
