"""What runs on a GPU runner must not rot, or pass, where there is none."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import features
from commcheck.testing import run_ranks
from settings import NCCL_PAIR

ROOT = Path(__file__).parents[3]


def test_make_test_gpu_fails_without_a_gpu():
    result = subprocess.run(
        ["make", "-C", ROOT, "test-gpu", f"GPU_PYTHON={sys.executable}"],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode != 0
    assert "make test-gpu needs a GPU" in result.stderr


def test_the_benchmark_prints_a_ratio_for_each_call(capsys):
    features.require(features.gloo_has("all_to_all"), "all_to_all on Gloo to stand in for NCCL's")

    def on_stand_ins(rank):
        NCCL_PAIR.without_gpu().enter()
        torch.cuda.get_device_name = lambda: "a stand-in"
        run = runpy.run_path(ROOT / "bench/collectives_cuda.py")["run"]
        run.__globals__.update(SIZES={"4 KiB": 4096}, BATCHES=1, CALLS=2)
        run(rank)

    run_ranks(on_stand_ins, 2)
    rows = [line for line in capsys.readouterr().out.splitlines() if line.endswith("x")]
    calls = "broadcast, gather, all_gather, scatter, all_to_all, all_reduce, reduce_scatter,"
    assert [row.split()[2] for row in rows] == calls.split()


def test_the_gpu_tests_need_no_outside_checksum_library():
    """GPU images rarely have one, and an error in collection would stop every test."""

    def collect(rank):  # a rank has imported torch already
        os.chdir(ROOT)
        assert "buffers.cases" not in sys.modules
        sys.modules["crc32c"] = None
        runpy.run_path("bench/checksum_cuda.py")
        files = ["tests/transport/gpu", *map(str, ROOT.glob("tests/buffers/test_gpu*.py"))]
        return int(pytest.main(["--collect-only", "-qq", *files]))

    assert run_ranks(collect, 1, timeout=120) == [0]
