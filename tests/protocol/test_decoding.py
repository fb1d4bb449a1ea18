"""No bytes may crash the decoders, pass as another record, or cost memory beyond their length."""

import tracemalloc

from hypothesis import example, given, settings
from hypothesis import strategies as st

from commcheck._protocol import codec, record, verdict
from commcheck._protocol.codec import seal, unseal
from commcheck._protocol.record import DAMAGED, Record

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=5)
    | st.dictionaries(st.sampled_from(["call", "root", "tag", "failed", "shape"]), inner),
    max_leaves=15,
)
records = st.builds(Record, *[st.binary(max_size=20)] * 3)


@given(st.dictionaries(st.integers(0, 99), records))
def test_records_come_back(sent):
    assert record.unpack_records(unseal(seal(record.pack_records(sent), "k"), "k"), sent) == sent


def test_every_flipped_bit_and_every_other_key_is_refused():
    line = seal(record.pack_records({3: Record(b"{}", b"payload", b"a.py:1")}), "round/7")
    assert unseal(line, "round/7") and unseal(line, "round/8") is None
    for bit in range(8 * len(line)):
        damaged = bytearray(line)
        damaged[bit // 8] ^= 1 << bit % 8
        assert unseal(bytes(damaged), "round/7") is None


@settings(max_examples=200)
@given(st.binary(max_size=60) | values.map(lambda value: seal(value, "")[8:]))
@example(b"[" * 100_000)
@example(b"9" * 100_000)
@example(b'[[[0],"e30=","",""],[1e999,"","",""]]')
@example(b'["go",["\\u00e9"],[],""]')
def test_any_bytes_behind_a_valid_checksum(body):
    tracemalloc.start()
    content = unseal(codec._checksum(body, "k") + body, "k")
    decoded = record.unpack_records(content, [0, 1])
    outcome = verdict.unpack_verdict(content)
    judged = verdict.judge({**decoded, 2: Record(body, body, body), 3: DAMAGED}, 1)
    versus = verdict.judge({0: Record(body, body, body), 1: Record(b'{"call": 0}', b"", b"")}, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(decoded) == [0, 1] and (outcome is None or type(outcome) is verdict.Verdict)
    assert judged.kind in (verdict.DAMAGE, verdict.FAILURE) and len(versus.message) <= 10_000
    assert peak < 200_000 + 100 * len(body)
