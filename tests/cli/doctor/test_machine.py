"""Limits, directories, Python environments, and versions that differ."""

import shutil
import ssl
import sys
from pathlib import Path

import pytest

import netns
from cli.doctor.harness import check, member, verdicts, words
from commcheck._cli.doctor.probes.loaded import loaded_libraries


def test_small_limits_and_bad_directories(doctor, tmp_path):
    paths = {name: tmp_path / name for name in ("missing", "unwritable", "full")}
    with netns.Network([netns.HostSpec(shm_size="64m")]) as net:
        (host,) = net.hosts
        for name, options in (("unwritable", "ro"), ("full", "size=4k")):
            paths[name].mkdir()
            host.mount_tmpfs(paths[name], options)
        host.run("fallocate", "--length=4k", paths["full"] / "filler")
        result = doctor(
            *(f"--dir={path}" for path in paths.values()),
            prefix=[*host.prefix, "prlimit", "--nofile=64", "--memlock=65536"],
        ).result()
        assert host.run("ls", "-A", paths["full"]) == "filler\n"
    assert "64 MiB" in result.one("resources.shm")["message"]
    assert result.one("resources.descriptors")["message"].endswith("is 64")
    assert "64 KiB" in result.one("resources.memlock")["message"]
    for name, path in paths.items():
        assert str(path) in result.one(f"dir.{name}")["message"]


def test_usual_limits_warn_only_where_they_matter():
    usual = {"descriptors": 1024, "locked_memory": 8 << 20, "rdma_devices": []}
    assert check(member(system=usual)) == []
    rdma = usual | {"rdma_devices": ["mlx5_0"]}
    assert verdicts(check(member(system=rdma))) == [("resources.memlock", "warning")]
    assert check(member(system=rdma | {"locked_memory": -1})) == []
    large = check(member(size=1024, system=usual), merged=False)
    assert verdicts(large) == [("resources.descriptors", "failure")]


@pytest.fixture
def other_environment(tmp_path):
    root = tmp_path / "conda" / "envs" / "other"
    for directory in ("conda-meta", "bin", "lib/python3/site-packages"):
        (root / directory).mkdir(parents=True)
    (root / "bin" / "python").symlink_to(sys.executable)
    return root


def test_two_stacked_environments(doctor, other_environment):
    other = other_environment
    libraries = loaded_libraries("libssl.", "libcrypto.")
    if not libraries:
        pytest.skip("this Python links OpenSSL statically")
    for library in libraries:
        shutil.copy(library, other / "lib")
    result = doctor(
        PATH=f"{other}/bin:/usr/bin:/bin",
        CONDA_PREFIX=other,
        LD_LIBRARY_PATH=other / "lib",
        PYTHONPATH=other / "lib/python3/site-packages",
        REQUESTS_CA_BUNDLE=other / "ssl/cacert.pem",
    ).result()
    for name in ("path", "libraries", "packages", "ca-bundle"):
        assert str(other) in words(result.one(f"environment.{name}"))
    if all(str(other) in path for path in result.report["hosts"][0]["openssl_libraries"]):
        assert ssl.OPENSSL_VERSION in result.one("environment.openssl")["message"]
    else:  # conda's Python has an RPATH, which outranks LD_LIBRARY_PATH
        assert (Path(sys.base_prefix) / "conda-meta").exists()


def test_an_openssl_that_does_not_load(doctor, other_environment):
    libraries = loaded_libraries("libssl.")
    if not libraries or (Path(sys.base_prefix) / "conda-meta").exists():
        pytest.skip("LD_LIBRARY_PATH cannot change this Python's OpenSSL")
    broken = other_environment / "lib" / Path(libraries[0]).name
    broken.write_text("not a library")
    result = doctor(LD_LIBRARY_PATH=broken.parent).result()
    assert result.one("environment.openssl")["severity"] == "failure"
    assert str(broken) in result.one("environment.openssl")["message"]


def test_an_activated_environment_is_fine(doctor):
    variables = {"PATH": f"{sys.prefix}/bin:/usr/bin", "LD_LIBRARY_PATH": f"{sys.prefix}/lib"}
    assert doctor(VIRTUAL_ENV=sys.prefix, **variables).result().problems() == {"torch.import"}


def test_versions_that_differ_blame_the_minority():
    def rank(number, torch="2.8.0", nccl="2.27.3"):
        return member(number, 3, f"node{number}", build={"torch": torch, "nccl": nccl})

    assert check(rank(0), rank(1), rank(2)) == []
    torch, nccl = check(rank(0, torch="2.9.0"), rank(1), rank(2, nccl="2.21.5"), backend="nccl")
    assert (torch.severity, torch.hosts) == ("warning", ("node0",))
    assert torch.evidence == ("2.8.0: ranks 1-2 on node1, node2", "2.9.0: rank 0 on node0")
    assert (nccl.severity, nccl.ranks) == ("failure", (2,))
