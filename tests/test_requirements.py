"""What pip and uv do with the project's requirements, offline and among stand-in distributions."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib.metadata import distributions
from pathlib import Path

import pytest

PYPROJECT = (Path(__file__).parents[1] / "pyproject.toml").read_text()
# Python 3.10 has no tomllib.
REQUIREMENTS = re.findall(r'"(.*?)"', re.search(r"(?ms)^dependencies = \[(.*?)\]", PYPROJECT)[1])
OLDEST = {"numpy": "1.21.2", "cloudpickle": "2.0.0", "psutil": "5.8.0", "rich": "12.3.0"}
NEWEST = {"torch": "2.99.0", "numpy": "2.99.0", "cloudpickle": "99", "psutil": "99", "rich": "99"}
NIGHTLY = "2.100.0.dev20270101"


def files_of(name, version, requirements=()):
    folder = f"{name}-{version}.dist-info"
    files = {
        f"{folder}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        + "".join(f"Requires-Dist: {each}\n" for each in requirements),
        f"{folder}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = f"{folder}/RECORD"
    return files | {record: "".join(f"{path},,\n" for path in [*files, record])}


def write_wheel(folder, name, version, requirements=()):
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in files_of(name, version, requirements).items():
            wheel.writestr(member, text)
    return path


@pytest.fixture(params=["pip", "uv"])
def install(request, tmp_path):
    """Installs commcheck beside the given versions, and returns the versions afterwards."""
    python = tmp_path / "env/bin/python"
    if request.param == "pip":
        command = [sys.executable, "-m", "pip", "--python", python, "install", "--no-cache-dir"]
    elif uv := shutil.which("uv", path=sysconfig.get_path("scripts")) or shutil.which("uv"):
        command = [uv, "pip", "install", "--python", python, "--no-config", "--no-cache"]
    else:
        pytest.skip("needs uv")
    venv.create(tmp_path / "env", symlinks=True)
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (index := tmp_path / "index").mkdir()
    for name, version in [*NEWEST.items(), ("torch", NIGHTLY)]:
        write_wheel(index, name, version)
    command += ["--no-index", "--find-links", index]
    command += [write_wheel(tmp_path, "commcheck", "1", REQUIREMENTS)]

    def install_beside(present):
        for name, version in present.items():
            for path, text in files_of(name, version).items():
                (packages / path).parent.mkdir(exist_ok=True)
                (packages / path).write_text(text)
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "UV_"))}
        subprocess.run(command, env=environment | {"PIP_CONFIG_FILE": os.devnull}, check=True)
        versions = {each.name: each.version for each in distributions(path=[str(packages)])}
        assert versions.pop("commcheck") == "1"
        return versions

    return install_beside


@pytest.mark.parametrize(
    "torch",
    [
        "2.1.0.dev20230801+cu121",
        "2.1.0a0+32f93b1",
        "2.6.0+cu124",
        "2.8.0a0+5228986.nv25.06",
        "2.15.0.dev20261201+cpu",
    ],
)
def test_nothing_that_is_in_range_is_replaced(install, torch):
    present = OLDEST | {"torch": torch}
    assert install(present) == present


def test_a_torch_that_is_too_old_is_replaced_by_a_release_and_not_by_a_nightly(install):
    assert install({"torch": "2.0.1+cu118"}) == NEWEST
