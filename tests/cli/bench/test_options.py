"""Everything that is settled before a rank starts."""

import json
import os

import pytest

from commcheck._base.launcher import claims
from commcheck._cli.bench import main
from commcheck._cli.bench.findings import Abort
from commcheck._cli.bench.launch.discovery import launching_claim, under_launcher
from commcheck._cli.bench.options import parse_options
from commcheck._cli.bench.plan import make_plan
from commcheck._cli.bench.report.baseline import read_baseline

K, M = 1 << 10, 1 << 20
SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "3",
    "SLURM_NTASKS": "4",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
}
RESULT = {
    "collective": "all_reduce",
    "dtype": "float",
    "op": "sum",
    "root": None,
    "size_bytes": 8,
    "count": 2,
    "variant": "plain",
    "iterations": 5,
    "median_us": 12.5,
}
BASELINE = {
    "format": "commcheck-bench",
    "version": 1,
    "job": {"ranks": 2, "backend": "gloo"},
    "results": [RESULT],
}


def plan(arguments, ranks=2):
    return make_plan(parse_options(arguments.split()).workload, ranks, on_gpu=False)


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        ("-b 8 -e 100 -f 2", [8, 16, 32, 64]),
        ("-b 1M -e 3.5mb", [M, 2 * M, 3 * M]),
        ("--minbytes=1k --maxbytes 2KiB -i 512", [K, K + 512, 2 * K]),
        ("-b 0 -e 16 -f 4", [0, 4, 16]),
        ("-e 1K", [8, 64, 512, K]),
        ("-b 64M", [64 * M]),
        ("--format nccl-tests", [32 * M]),
    ],
)
def test_sizes(arguments, sizes):
    assert [case.size_bytes for case in plan(f"--collective all_reduce {arguments}").cases] == sizes


def test_names_as_people_type_them():
    argv = ["--collective", "AllReduce, all-gather", "alltoall_perf", "-d", "BF16", "-o", "Max"]
    workload = parse_options(argv).workload
    assert workload.collectives == ("all_reduce", "all_gather", "all_to_all")
    assert (workload.datatypes, workload.ops) == (("bfloat16",), ("max",))


@pytest.mark.parametrize("end", ["\r", " \r"])
@pytest.mark.parametrize("line", ["--pairs", "-J out.json", "--format nccl-tests", "-e 8mb"])
def test_a_script_saved_with_crlf(line, end):
    assert parse_options((line + end).split(" ")) == parse_options(line.split())


def test_a_tilde_that_the_shell_left(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert str(parse_options(["--html=~/page.html"]).html) == "/home/me/page.html"


@pytest.mark.parametrize("text", ["12.5", "12.5 GB/s", "12500MB/s", "100Gbps", "100 Gb/s"])
def test_bandwidths(text):
    assert parse_options(["--min-busbw", text]).min_busbw == 12.5


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--frobnicate", "unrecognized"),
        ("--collective allgater", "'allgater' is not one of"),
        ("-b 2M -e 1M", "larger than"),
        ("-e 8X", "unit 'x'"),
        ("-n 0", "whole number from 1"),
        ("-G 100", "CUDA graphs"),
        ("-x 3", "from 0 to 2"),
        ("-V 0", "from 1 to 128"),
        ("--duration 0", "longer than 0"),
        ("--min-busbw nan", "not a bandwidth"),
        ("--tolerance 25", "0.25 or 25%"),
    ],
)
def test_a_bad_flag_exits_2_with_its_cause(arguments, cause, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments.split())
    assert stop.value.code == 2 and cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-r 2", "ranks are 0 to 1"),
        ("-b 8 -e 1T -i 8", "over 100000 cases"),
        ("--collective all_reduce -d int8 -o avg", "cannot average"),
    ],
)
def test_an_impossible_plan(arguments, cause):
    with pytest.raises(Abort, match=cause):
        plan(arguments)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-J {0}/absent/out.json", "does not exist"),
        ("--html {0}", "not a regular file"),
        ("-J {0}/a.json --baseline {0}/a.json", "would overwrite"),
    ],
)
def test_an_output_that_would_fail_or_lose_data(arguments, cause, tmp_path, capsys):
    assert main(arguments.format(tmp_path).split()) == 2
    assert cause in capsys.readouterr().err


def test_srun_needs_no_wrapper(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    found = [claims(SRUN | {"SLURM_JOB_ID": job}) for job in ("7", "8")]
    first, second = (under_launcher(launching_claim(own), own, 1) for own in found)
    assert (first.rank, first.size, first.address) == (3, 4, "gpu07")
    assert first.port != second.port


@pytest.mark.parametrize("mpi", ["OMPI_COMM_WORLD", "PMI"])
def test_the_step_of_mpiruns_daemons_gives_no_address(monkeypatch, mpi):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("commcheck._cli.bench.launch.mpi.ask_pmix", lambda: None)
    found = claims(SRUN | {f"{mpi}_RANK": "7", f"{mpi}_SIZE": "8", "MPI_LOCALRANKID": "0"})
    with pytest.raises(Abort, match="set MASTER_ADDR"):
        under_launcher(launching_claim(found), found, 1)


def test_nccl_tests_newer_flags_and_its_device(monkeypatch, capsys):
    monkeypatch.setenv("NCCL_TESTS_DEVICE", "2")
    options = parse_options(["-x", "1", "-V", "16"])
    assert (options.workload.cta_policy, options.first_gpu) == (1, 2)
    monkeypatch.setenv("NCCL_TESTS_DEVICE", "cuda:2")
    with pytest.raises(SystemExit):
        parse_options([])
    assert "NCCL_TESTS_DEVICE: 'cuda:2' is not" in capsys.readouterr().err


def test_a_script_that_hides_the_launchers_ranks_fails():
    with pytest.raises(Abort, match=r"Slurm started 4 processes .* only 1 would join") as stop:
        launching_claim(claims(SRUN | {"RANK": "0", "WORLD_SIZE": "1"}))
    assert stop.value.finding.exit_status == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_baseline_as_editors_save_it(tmp_path, encoding):
    path = tmp_path / "baseline.json"
    path.write_text(json.dumps(BASELINE, indent=2), encoding, newline="\r\n")
    baseline = read_baseline(path)
    assert list(baseline.median_us.values()) == [12.5]
    baseline.require_comparable(plan(""), 2, "gloo")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# nThread 1", "not JSON"),
        ("[]", "not written by commcheck-bench"),
        (json.dumps(BASELINE | {"version": 2}), "version is 2"),
        (json.dumps(BASELINE | {"job": {}}), "'ranks' is missing"),
        (json.dumps(BASELINE | {"results": [RESULT | {"median_us": "1"}]}), "median_us is '1'"),
        (json.dumps(BASELINE | {"results": [RESULT | {"median_us": 9**400}]}), "damaged"),
        (json.dumps(BASELINE | {"results": [RESULT | {"median_us": 5e-324}]}), "5e-324, not"),
        (json.dumps(BASELINE | {"results": [RESULT | {"median_us": 1e308}]}), "damaged"),
        (json.dumps(BASELINE | {"job": {"ranks": 2, "backend": "\x1b[2J\n" * 999}}), "x1b"),
        (json.dumps(BASELINE | {"version": "9" * 9999}), "version is"),
        (json.dumps(BASELINE | {"results": []}), "none of this run's"),
        (json.dumps(BASELINE | {"job": {"ranks": 8, "backend": "nccl"}}), "8 ranks on nccl"),
    ],
)
def test_a_baseline_that_cannot_gate(tmp_path, text, cause):
    path = tmp_path / "baseline.json"
    path.write_text(text)
    with pytest.raises(Abort, match=cause) as stop:
        read_baseline(path).require_comparable(plan(""), 2, "gloo")
    assert str(stop.value).isprintable() and len(str(stop.value)) < 1000
