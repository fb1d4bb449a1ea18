import pytest

import features
from cli.bench.signals import count_time_from
from commcheck._cli.bench.measure import run as cycles

QUICK = "-b 8 -e 300K -f 35000 -n 2 -w 0"


def test_every_collective_is_verified_beside_its_checked_call(bench):
    def prepare(rank):
        import os
        import sys

        os.environ.update(NCCL_TOKEN="hunter2", COMMCHECK_HOST_ID="nœud\x1b[2J")
        sys.stdout.reconfigure(encoding="ascii", errors="strict")

    run = bench(f"--collective all -r 1 {QUICK}", ranks=3, prepare=prepare)
    assert run.statuses == [0, 0, 0], run.output
    assert "3 ranks on 1 host" in run.outputs[0] and "\x1b" not in run.output
    assert "n\\u0153ud\\x1b[2J: ranks 0-2" in run.outputs[0]
    assert "hunter2" not in str(run.report) + run.output
    assert (run.report["version"], run.report["status"]) == (1, "healthy")
    results = run.report["results"]
    checked = {result["collective"] for result in results if result["variant"] == "checked"}
    assert {result["collective"] for result in results} - checked == {"reduce", "sendrecv"}
    assert len({result["collective"] for result in results}) == 11
    factors = dict.fromkeys(
        ["gather", "scatter", "all_gather", "reduce_scatter", "all_to_all"], 2 / 3
    )
    for result in results:
        assert (result["wrong"], result["iterations"]) == (0, 2)
        assert 0 < result["median_us"] <= result["p99_us"] <= result["worst_us"]
        algbw = result["size_bytes"] / (result["median_us"] * 1e-6) / 1e9
        factor = (factors | {"all_reduce": 4 / 3}).get(result["collective"], 1)
        assert (result["algbw_gbs"], result["busbw_gbs"]) == pytest.approx((algbw, algbw * factor))


def test_every_type_and_reduction_is_exact(bench):
    run = bench("--collective all_reduce -d all -o all -b 4K -e 4K -n 1 -w 0", ranks=3)
    assert run.statuses == [0, 0, 0], run.output
    assert len(run.report["results"]) >= 40
    assert "skipped: Gloo cannot average integers" in run.report["notes"]


def test_no_operation_of_reduce_scatter_fails_on_a_healthy_host(bench):
    run = bench("--collective reduce_scatter -o all -b 1K -e 1K -n 1 -w 0", ranks=2)
    assert run.statuses == [0, 0], run.output
    skipped = any("whatever the operation" in note for note in run.report["notes"])
    assert skipped == ({result["op"] for result in run.report["results"]} == {"sum"})


def test_one_wrong_element_in_one_timed_call_is_found_in_every_collective(bench):
    features.require(features.gloo_has("reduce_scatter_tensor"), "reduce_scatter_tensor on Gloo")

    def prepare(rank):
        import itertools

        import torch
        import torch.distributed as dist

        def spoil(name, destination):
            real, calls = getattr(dist, name), itertools.count()

            def spoiled(*arguments):
                result = real(*arguments)
                for work in result or ():
                    work.wait()
                if next(calls) == 3:
                    destination(*arguments).view(torch.uint8)[-1] ^= 1
                return result and []

            setattr(dist, name, spoiled)

        if rank == 0:
            for name in ("broadcast", "all_reduce", "reduce", "scatter", "all_to_all_single"):
                spoil(name, lambda first, *_: first)
            for name in ("all_gather_single", "all_gather_into_tensor"):
                if hasattr(dist, name):
                    spoil(name, lambda first, *_: first)
            for name in ("reduce_scatter_single", "reduce_scatter_tensor"):
                if hasattr(dist, name):
                    spoil(name, lambda first, *_: first)
            spoil("gather", lambda _, parts, root: parts[1])
            spoil("batch_isend_irecv", lambda transfers: transfers[1].tensor)

    run = bench("--collective all -b 1M -e 1M -n 5 -w 0", prepare=prepare)
    assert run.statuses == [1, 1], run.output
    assert run.blamed() == [("wrong_data", [0])] * 9
    plain = [result for result in run.report["results"] if result["variant"] == "plain"]
    assert {result["wrong"] for result in plain if result["dtype"]} == {1}


def test_a_soak_catches_a_rare_fault_and_keeps_one_row(bench, tmp_path):
    def prepare(rank):
        import itertools

        import torch.distributed as dist

        real, calls = dist.all_reduce, itertools.count()

        def rarely_wrong(tensor, op):
            real(tensor, op)
            if rank == 1 and next(calls) == 1:
                tensor[0] += 1
                (tmp_path / "struck").touch()

        count_time_from(cycles, tmp_path / "struck")
        dist.all_reduce = rarely_wrong

    soak = "--collective all_reduce -b 64 -e 64 -n 1 -w 0 --duration 200ms"
    run = bench(soak, prepare=prepare)
    result, checked = run.report["results"]
    assert (result["wrong"], result["wrong_ranks"], checked["wrong"]) == (1, [1], 0)
    assert result["iterations"] > 1 and run.report["elapsed_s"] >= 0.2
    assert run.statuses == [1, 1]


def test_the_nccl_tests_format(bench):
    run = bench("--format nccl-tests --collective all_gather -b 16 -e 1.5M -f 256 -g 1 -n 2 -G 0")
    lines = run.outputs[0].splitlines()
    rows = [line.split() for line in lines if line.startswith(" ")]  # torch logs here too
    assert [row[:5] for row in rows] == [
        [str(size), str(size // 8), "float", "none", "-1"] for size in (0, 4096, 1 << 20)
    ]
    assert ["#", "out-of-place", "in-place"] in [line.split() for line in lines]
    names = next(line for line in lines if "redop" in line).split()
    assert " ".join(names) == "# size count type redop root" + " time algbw busbw #wrong" * 2
    for time, algbw, busbw, wrong in (rows[-1][5:9], rows[-1][9:]):
        assert float(algbw) == pytest.approx((1 << 20) / float(time) / 1e3, abs=0.006)
        assert (float(busbw), wrong) == (pytest.approx(float(algbw) / 2, abs=0.01), "0")
    assert "# Out of bounds values : 0 OK" in lines
    (average,) = (line[25:] for line in lines if line.startswith("# Avg bus bandwidth    : "))
    assert float(average) == pytest.approx(
        sum(float(r[7]) + float(r[11]) for r in rows) / 6, abs=0.01
    )


def test_the_verdict_goes_to_stderr_when_the_log_is_full(bench):
    def prepare(rank):
        import os
        import sys

        os.dup2(os.open("/dev/full", os.O_WRONLY), sys.stdout.fileno())

    run = bench("--collective barrier -n 1", prepare=prepare)
    assert run.statuses == [1, 1]
    assert "FAILED" in run.outputs[0] and "No space left" in run.outputs[0]


def test_gates_pass_and_fail(bench, tmp_path):
    import json

    work = "--collective all_reduce -b 1K -e 1K -n 3"
    run = bench(f"{work} --min-busbw 1000GB/s")
    assert (run.statuses, run.blamed()) == ([1, 1], [("gate", [])])
    baseline = tmp_path / "baseline.json"
    for median_us, status in ((1e9, 0), (1e-3, 1)):
        run.report["results"][0]["median_us"] = median_us
        baseline.write_text(json.dumps(run.report))
        run = bench(f"{work} --baseline {baseline} --min-busbw 1e-12")
        assert run.statuses == [status, status], run.output
    assert "of the baseline's speed" in run.output
