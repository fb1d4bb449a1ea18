import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commcheck._base.units import parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("0", 0),
        ("4096", 4096),
        ("8B", 8),
        ("8k", 8192),
        ("1.5M", 3 << 19),
        ("8MB", 8 << 20),
        ("8mb", 8 << 20),
        (" 8 MiB\r\n", 8 << 20),
        ("8\u00a0Gi", 8 << 30),
        (".5K", 512),
        ("1e6", 10**6),
        ("2T", 2 << 40),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("500ms", 0.5), ("10m", 600), ("10 Min", 600), ("1h30m", 5400), ("1.5 h", 5400)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("parse", "text", "cause"),
    [
        (parse_size, "", "empty"),
        (parse_size, "-1M", "negative"),
        (parse_size, "8X", "unit 'x'"),
        (parse_size, "1,5M", "comma"),
        (parse_size, "1.5", "whole number"),
        (parse_size, "1M 2K", "more than one"),
        (parse_size, "inf", "expected a number"),
        (parse_duration, "nan", "expected a number"),
        (parse_duration, "1h30", "needs a unit"),
        (parse_duration, "10:00", "expected a number at ':00'"),
        (parse_duration, "3 weeks", "unit 'weeks'"),
    ],
)
def test_a_refusal_names_its_cause(parse, text, cause):
    with pytest.raises(ValueError, match=cause):
        parse(text)


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("0123456789.e+- kmhsib", max_size=12), st.sampled_from([parse_size, parse_duration]))
def test_any_text_gives_a_finite_amount_or_is_quoted_back(text, parse):
    try:
        assert 0 <= parse(text) < float("inf")
    except ValueError as error:
        assert repr(text) in str(error)
