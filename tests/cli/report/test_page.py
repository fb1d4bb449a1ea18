"""`commcheck report --html`."""

import html.parser
import random

import pytest

from commcheck._base import Identity
from commcheck._cli.report import page
from commcheck._status import (
    Job,
    JobFinding,
    JobReport,
    Lateness,
    RankRecord,
    RankStatus,
    RecordedCall,
)


def stalled_job(size, text="train.py"):
    """Groups of 8 work in turn with all ranks. The last rank but one is slow, and then stops."""
    culprit, noise, records = size - 2, random.Random(size), []
    for rank in range(size):
        calls = []
        for step in range(1, 31):
            calls += [
                RecordedCall(f"{rank // 8 + 1}/nccl", step, "all_gather", "", f"{text}:12", step),
                RecordedCall("0/nccl", step, "all_reduce", "", f"{text}:40", step + 0.5),
            ]
        calls = [each._replace(state="finished") for each in calls]
        calls[-1:] = [] if rank == culprit else [calls[-1]._replace(state="waiting")]
        share = 0.21 if rank == culprit else max(noise.gauss(0, 0.01), 0)
        late = Lateness(share, share / 10, f"at {text}:31" if rank == culprit else "")
        who = Identity(f"{text}-{rank // 8}", rank, "", 0, 0, 0, "")
        records.append(RankRecord(rank, RankStatus(who), 31, calls, (), late))
    headline = f"all_reduce (call 30) has waited 30 s for rank {culprit}\n  it runs {text}:31"
    findings = [
        JobFinding("stall", headline, [culprit], severity="stall", call=("0/nccl", 30)),
        JobFinding("straggler", f"rank {culprit} is a straggler at {text}\n  {text}", [culprit]),
    ]
    doing = {r: f"runs {text}:31" if r == culprit else "waits in all_reduce" for r in range(size)}
    return JobReport(Job("job", size, 0, text), "stalled", findings, records, doing, [text])


class Elements(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.found = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))

    def count(self, tag, style=None):
        return sum(t == tag and style in (None, a.get("class")) for t, a in self.found)


@pytest.mark.parametrize("size", [3, 1024])
def test_the_fault_is_marked_on_a_small_page(size):
    text = page.render(stalled_job(size))
    elements = Elements(text)
    assert f"<h1>Stalled: all_reduce (call 30) has waited 30 s for rank {size - 2}</h1>" in text
    assert elements.count("td", "absent") == elements.count("th", "marked") == 1
    assert "21%, 21.0 ms a step, at train.py:31" in text
    assert elements.count("tr") < 60 and len(text) < 400_000


@pytest.mark.parametrize("size", [3, 20])
def test_it_loads_nothing_and_text_stays_text(size):
    elements = Elements(page.render(stalled_job(size, '"></title><img src=x><script>'))).found
    assert not {tag for tag, _ in elements} & {"img", "script", "link", "a"}
    assert not any({"src", "href"} & attributes.keys() for _, attributes in elements)


def test_ranks_without_records_and_calls_in_crossed_order():
    report = stalled_job(3)
    first, second, _ = report.ranks
    ranks = [first, second._replace(calls=second.calls[::-1], lateness=None), RankRecord(2)]
    assert "no record of a call" in page.render(report._replace(ranks=ranks))
    empty = report._replace(ranks=[RankRecord(rank) for rank in range(3)], findings=[])
    assert "No call was recorded" in page.render(empty)
