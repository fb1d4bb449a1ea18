"""The GPU rules, on facts written out in the form that the probes post."""

import struct

import pytest
import torch

from cli.doctor.harness import check, member, rank_variables, verdicts, words
from commcheck._cli.doctor.probes.system import read_pcie

CUDA_10 = ["sm_37", "sm_50", "sm_60", "sm_70", "sm_75"]
CUDA_12 = ["sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
BUILD = {"torch": "2.8.0", "cuda": "12.6", "has_nccl": True, "driver": "560.35.03"}


def gpu(capability=80, architectures=CUDA_12, count=2, own=0, **more):
    devices = [{"name": "A100", "uuid": f"GPU-{i}", "capability": capability} for i in range(count)]
    return {"devices": devices, "own": own, "architectures": architectures, "step": "x", **more}


def hang(step):
    return {"gpu": {"step": step, "kind": "hang", "how": "did not finish", "output": []}}


@pytest.mark.parametrize(
    ("capability", "architectures", "severity"),
    [
        (80, CUDA_12, None),
        (89, CUDA_12, None),
        (90, ["sm_90a"], None),
        (103, ["sm_100f"], None),
        (103, ["sm_100a"], "failure"),
        (87, CUDA_12, "failure"),
        (87, ["sm_87"], None),
        (87, ["sm_80", "compute_80"], "warning"),
        (89, ["sm_87"], "failure"),
        (72, ["sm_70"], "failure"),
        (101, ["sm_100"], "failure"),
        (103, ["sm_101"], "failure"),
        (110, ["sm_101"], None),
        (80, CUDA_10, "failure"),
        (80, ["sm_86", "compute_86"], "failure"),
        (61, CUDA_12, "failure"),
        (120, CUDA_12, "failure"),
        (120, ["compute_90a"], "failure"),
        (120, [*CUDA_12, "compute_90"], "warning"),
    ],
)
def test_code_for_the_gpu(capability, architectures, severity):
    findings = check(member(build=BUILD, gpu=gpu(capability, architectures, kernel_ran=True)))
    assert verdicts(findings) == ([("gpu.architecture", severity)] if severity else [])


def test_a_cuda_10_build_freezes_on_an_a100():
    facts = member(
        build=BUILD | {"cuda": "10.1", "driver_cuda": "11.0"},
        gpu=gpu(80, [*CUDA_10, "compute_37"], stage="kernel"),
        faults=hang("a tiny kernel on GPU 0"),
    )
    assert verdicts(check(facts)) == [("gpu.architecture", "failure"), ("gpu.kernel", "failure")]


@pytest.mark.parametrize(
    ("cuda", "driver", "too_old"),
    [
        ("12.8", "12.2", False),
        ("11.8", "13.0", False),
        ("13.0", "12.8", True),
        ("10.2", "10.1", True),
    ],
)
def test_driver_age(cuda, driver, too_old):
    build = BUILD | {"cuda": cuda, "driver_cuda": driver}
    facts = member(build=build, gpu={"devices": []} if too_old else gpu())
    assert verdicts(check(facts)) == ([("gpu.driver", "failure")] if too_old else [])


def test_no_gpu_matters_only_if_one_is_expected():
    cpu = member(build={"torch": "2.8.0", "cuda": None, "has_nccl": False}, gpu={"devices": []})
    assert check(cpu) == []
    assert verdicts(check(cpu, backend="nccl")) == [("gpu.unusable", "failure")]
    broken = member(build=BUILD, gpu={"devices": [], "unavailable": ["Error 802"]})
    assert verdicts(check(broken)) == [("gpu.unusable", "warning")]


def test_two_ranks_on_one_gpu():
    def ranks(*owns, nccl="2.30.7", **variables):
        return [
            member(
                environ=rank_variables(r, len(owns), 1) | {k: v[r] for k, v in variables.items()},
                build=BUILD | {"nccl": nccl},
                gpu=gpu(own=own),
            )
            for r, own in enumerate(owns)
        ]

    assert check(*ranks(0, 1)) == []
    (finding,) = check(*ranks(0, 1, 0))
    assert (finding.check, finding.ranks) == ("gpu.shared", (0, 2))
    assert check(*ranks(0, 0), backend="gloo") == []
    assert check(*ranks(0, 0, NCCL_HOSTID="ab")) == []
    assert check(*ranks(0, 0, NCCL_MULTI_RANK_GPU_ENABLE="11")) == []
    for nccl, switches in [("2.29.7", "11"), ("2.30.7", "10"), ("2.30.7", ["true"] * 2)]:
        assert check(*ranks(0, 0, nccl=nccl, NCCL_MULTI_RANK_GPU_ENABLE=switches), prefix="gpu")


def test_machine_code_runs_where_torch_says():
    if not (requirements := getattr(torch.cuda, "DEVICE_REQUIREMENT", None)):
        pytest.skip("this torch has no such table")
    for code, devices in requirements.items():
        for device in requirements:
            findings = check(member(build=BUILD, gpu=gpu(device, [f"sm_{code}"])))
            renumbered = {code, device} == {101, 110}  # some tables have only one direction
            assert (not findings) == (device in devices or renumbered), (code, device)


@pytest.mark.parametrize("acs_control", [0x001D, 0x0001])
def test_a_copy_that_hangs_names_acs_and_the_iommu(tmp_path, acs_control):
    bridge = tmp_path / "pci0000:00" / "0000:00:01.0"
    card = bridge / "0000:01:00.0"
    (card / "iommu_group").mkdir(parents=True)
    (card / "iommu_group" / "type").write_text("DMA-FQ\n")
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    config = bytearray(4096)
    struct.pack_into("<I", config, 0x100, 0x148 << 20 | 0x0001)  # error reporting, then ACS
    struct.pack_into("<IHH", config, 0x148, 0x000D, 0x005F, acs_control)
    (bridge / "config").write_bytes(config)
    (tmp_path / "devices").mkdir()
    (tmp_path / "devices" / card.name).symlink_to(card)

    facts = member(
        build=BUILD, gpu=gpu(stage="copy"), system={"pcie": read_pcie(tmp_path / "devices")}
    )
    assert check(facts) == []
    (finding,) = check(facts | {"faults": hang("a copy from GPU 0 to GPU 1")})
    assert finding.message == "a copy from GPU 0 to GPU 1 did not finish"
    assert "the IOMMU translates" in words(vars(finding))
    assert ("ACS is on at 0000:00:01.0" in words(vars(finding))) == (acs_control == 0x001D)


def test_a_step_that_had_no_time_is_not_blamed_on_the_gpu():
    faults = {"gpu": hang("starting CUDA")["gpu"] | {"kind": "no-time"}}
    facts = member(build=BUILD, gpu={"step": "starting CUDA"}, faults=faults)
    assert verdicts(check(facts)) == [("run.timeout", "failure")]


def test_a_copy_that_changes_bytes():
    facts = member(build=BUILD, gpu=gpu(wrong_copy="GPU 0 to GPU 1"))
    assert verdicts(check(facts)) == [("gpu.copy", "failure")]
