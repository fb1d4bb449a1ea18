"""Properties of the verdict function, and of the messages at any size."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from commcheck._base.process import DEAD, Identity
from commcheck._base.text import name_ranks
from commcheck._protocol import verdict
from commcheck._protocol.record import DAMAGED, EVERYBODY, TOTAL, Record, sign
from commcheck._protocol.verdict import total
from commcheck._status.absence_report import Stall, write_report
from commcheck._status.diagnosis import RankStatus

texts = st.text(max_size=30)
sound = st.builds(
    sign,
    call=st.sampled_from(["safe_broadcast", "safe_gather"]),
    root=st.none() | st.integers(0, 3),
    tag=st.sampled_from([None, "a", "a\nb", 1]),
)
failed = st.builds(sign, call=st.just("safe_gather"), failed=texts)
payloads = st.binary(max_size=8)


def groups(signatures):
    records = st.builds(Record, signatures, payloads, texts.map(str.encode))
    return st.dictionaries(st.integers(0, 9), records, min_size=1)


@given(st.data(), sound)
def test_equal_signatures_go_on_whatever_their_sites(data, signature):
    records = data.draw(groups(st.just(signature)))
    sent = [record.payload for record in records.values()]
    assert verdict.judge(records, 1) == verdict.Verdict(verdict.GO, [])
    assert verdict.judge(records, 1, EVERYBODY).payloads == sent
    assert verdict.judge(records, 1, len(sent) - 1).payloads == sent[-1:]
    assert total(verdict.judge(records, 1, TOTAL).payloads) == total(sent)


@given(groups(sound))
def test_the_largest_side_is_never_blamed(records):
    sides = Counter(record.signature for record in records.values())
    result = verdict.judge(records, 1)
    assert result.kind == (verdict.GO if len(sides) == 1 else verdict.MISMATCH)
    (spared,) = {record.signature for rank, record in records.items() if rank not in result.ranks}
    assert len(records) - len(result.ranks) == sides[spared] == max(sides.values())


@given(groups(sound | failed | st.just(DAMAGED.signature)), st.randoms())
def test_failure_outranks_damage_outranks_mismatch_in_any_order(records, random):
    failing = sorted(r for r, record in records.items() if b"failed" in record.signature)
    damaged = sorted(r for r, record in records.items() if not record.signature)
    result = verdict.judge(records, 1)
    if failing or damaged:
        assert result.kind == (verdict.FAILURE if failing else verdict.DAMAGE)
        assert result.ranks == (failing or damaged)
    assert all(line.isprintable() for line in result.message.split("\n"))
    assert verdict.judge(dict(random.sample(list(records.items()), len(records))), 1) == result


def test_ties():
    def blamed(*roots_and_tags):
        signatures = [sign(call="c", root=root, tag=tag) for root, tag in roots_and_tags]
        return verdict.judge({r: Record(s, b"", b"") for r, s in enumerate(signatures)}, 1).ranks

    assert blamed((None, "a"), (None, "b")) == [1]
    assert blamed((1, "a"), (1, "b")) == [0]
    assert blamed((0, "a"), (1, "a")) == [1]
    assert blamed((0, "a"), (0, "b"), (0, "b")) == [0]


def test_messages_stay_short_when_1024_ranks_all_differ():
    ranks = range(0, 2048, 2)
    trace = b"  a line of traceback\n" * 90
    results = [
        verdict.judge({r: Record(sign(call="c", **{field: r}), trace, b"%d" % r) for r in ranks}, 1)
        for field in ("tag", "failed")
    ]
    statuses = {
        r: RankStatus(Identity(f"node{r}", r, "", 0, 0, 0, ""), DEAD, f"exited with {r}")
        for r in ranks
    }
    arrived = {r + 1: f"a.py:{r}" for r in ranks}
    results.append(write_report(Stall("c (call 2)", 60.0, arrived, ranks, number=2), statuses))
    for result in results:
        assert len(result.ranks) >= 1023
        assert len(result.message.splitlines()) < 30 and len(result.message) < 4000


@given(st.sets(st.integers(0, 14), min_size=1))
def test_rank_lists_read_back(ranks):
    spans = [span.split("-") for span in name_ranks(ranks).split(" ", 1)[1].split(", ")]
    assert {r for span in spans for r in range(int(span[0]), int(span[-1]) + 1)} == ranks
