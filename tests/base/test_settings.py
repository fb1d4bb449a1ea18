"""Time-outs, as variables and as arguments."""

import math
import os
from datetime import timedelta
from fractions import Fraction

import pytest
import torch

from commcheck import safe_broadcast, safe_broadcast_str
from commcheck._base import settings
from settings import ROUTES, on


@pytest.mark.parametrize("text", ["inf", " Inf\r", "+INFINITY"])
def test_a_variable_may_lift_the_limit(monkeypatch, text):
    monkeypatch.setenv("COMMCHECK_TIMEOUT", text)
    monkeypatch.setenv("COMMCHECK_WARN_AFTER", text)
    chosen = settings.read()
    assert chosen.timeout == chosen.warn_after == math.inf


@pytest.mark.parametrize("text", ["-inf", "nan", "0", "infinite"])
def test_a_bad_variable_is_named(monkeypatch, text):
    monkeypatch.setenv("COMMCHECK_TIMEOUT", text)
    with pytest.raises(ValueError, match="COMMCHECK_TIMEOUT"):
        settings.read()


def test_a_number_beyond_any_float_keeps_its_sign():
    assert settings.seconds(10**400) == settings.seconds(Fraction(10**400, 3)) == math.inf
    with pytest.raises(ValueError, match="timeout must be positive"):
        settings.seconds(-(10**5000))


@on(*ROUTES)
def test_calls_take_any_long_time_out(rank, setting):
    os.environ["COMMCHECK_TIMEOUT"] = "inf"
    for timeout in (None, 10**400, 1e300, timedelta.max):
        assert safe_broadcast_str(str(rank), timeout=timeout) == "0"
        assert not safe_broadcast(torch.full((9000,), rank), timeout=timeout).any()
