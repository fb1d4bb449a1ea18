"""The files and the verdict, without any rank."""

import base64
import json
import re
import sys
from html import escape

import pytest

from commcheck._cli.bench.measure.survey import Receipt, Survey
from commcheck._cli.bench.options import parse_options
from commcheck._cli.bench.placement import Placement
from commcheck._cli.bench.plan import make_plan
from commcheck._cli.bench.report.recorder import Recorder
from commcheck._cli.bench.results import BenchJob, Member
from commcheck._cli.host import tell_apart


def record(*arguments, hosts=("a", "b")):
    """Reports a healthy run of --pairs, and returns the exit status."""
    options = parse_options(["--pairs", *map(str, arguments)])
    plan = make_plan(options.workload, len(hosts), on_gpu=False)
    members = [Member(rank, host, 1, "cpu", "") for rank, host in enumerate(hosts)]
    survey = Survey(members, plan.pair_bytes, options.slow_below)
    recorder = Recorder(options)
    recorder.prepare(plan, Placement("Slurm", 0, len(hosts), 0, 1, "a", 1), "gloo")
    recorder.start(BenchJob("Slurm", "gloo", None, {}, members), plan, survey.pairs)
    for _ in survey.transfers():
        survey.record([Receipt(0.001, 0)] * len(hosts))
    return recorder.finish([])


def test_a_page_that_cannot_be_drawn_fails_the_run_everywhere(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "commcheck._cli.bench.report.page", None)
    assert record("--html", tmp_path / "page.html", "-J", tmp_path / "report.json") == 1
    assert "FAILED: 1 finding\n  cannot write" in capsys.readouterr().out
    assert json.loads((tmp_path / "report.json").read_text())["status"] == "failed"


@pytest.mark.filterwarnings("error::UserWarning")
def test_long_and_hostile_host_names_stay_text_and_leave_room_for_the_map(tmp_path):
    hosts = [f"<script>$x^$节{'n' * 80}{number}" for number in range(3)]
    assert record("--html", tmp_path / "page.html", hosts=hosts) == 0
    page = (tmp_path / "page.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;$x^$" in page
    heat_map = base64.b64decode(re.search('base64,([^"]*)', page)[1]).decode()
    assert all(escape(host) in heat_map for host in hosts) and "<script>" not in heat_map


def test_the_page_begins_with_the_verdict(tmp_path):
    assert record("--html", tmp_path / "page.html", "--min-busbw", 1000) == 1
    page = (tmp_path / "page.html").read_text()
    assert page.index("<h1>Failed") < page.index("links are below") < page.index("<img")


def test_a_baseline_says_when_it_leaves_the_pairs_out(tmp_path, capsys):
    baseline = tmp_path / "baseline.json"
    record("-J", baseline)
    record("--baseline", baseline)
    assert "does not gate" not in capsys.readouterr().out
    case = {"collective": "all_reduce", "dtype": "float", "op": "sum", "root": None, "count": 2}
    result = case | {"size_bytes": 8, "variant": "plain", "iterations": 1, "median_us": 1}
    baseline.write_text(json.dumps(json.loads(baseline.read_text()) | {"results": [result]}))
    record("--baseline", baseline, "-e", "1M")
    assert "no pairs of this size, so it does not gate them" in capsys.readouterr().out


def test_hosts_that_share_a_name_are_numbered():
    hosts = [("a", "w"), ("twin", "x"), ("twin", "y"), ("twin", "x")]
    assert tell_apart(hosts) == ["a", "twin#1", "twin#2", "twin#1"]
