import os
import random
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

from commcheck import MismatchError, safe_broadcast_str
from settings import EVERYWHERE, on

TEXTS = [
    "",
    " ",
    "trailing   ",
    "line\r\nbreaks\n",
    "nul\0inside\0",
    "=starts like a note",
    "Zürich 東京 🙂",
    os.fsdecode(b"undecodable-\xff\xfe"),
    "\ud83d\ude42 a pair that must stay two surrogates",
    *("x" * size for size in (4095, 4096, 4097, 16384, 16385, 65536, 65537)),
    "é" * 1_500_001,
]


@on(*EVERYWHERE)
def test_strings_come_back_exactly_from_every_root(rank, setting):
    for turn, text in enumerate(TEXTS):
        src = turn % setting.size
        received = safe_broadcast_str(text if rank == src else object(), src)
        assert type(received) is str
        assert received == text


@on(*EVERYWHERE)
def test_a_path_comes_back_as_a_string(rank, setting):
    assert safe_broadcast_str(Path("/a b") / str(rank), tag="dir", timeout=30) == "/a b/0"


@pytest.mark.ranks(3)
def test_quick_and_ordinary_calls_mix_and_keep_count(rank):
    """A rank takes the shortcut or not by its own arguments and by how long it has to wait."""
    delays = random.Random(rank)
    for turn in range(300):
        text = f"{turn}" * (2000 if turn % 7 == 0 else 1)
        timeout = timedelta(seconds=30) if (turn + rank) % 5 == 0 else 30
        time.sleep(delays.choice([0] * 9 + [0.004]))
        assert safe_broadcast_str(text, turn % 3, timeout=timeout, tag="t") == text
    with pytest.raises(MismatchError, match=r"\(call 301\): rank 2 disagrees on the root"):
        safe_broadcast_str("x", rank // 2)


@pytest.mark.ranks(2)
def test_numpys_integers_and_strings_are_tags_like_pythons(rank):
    for plain, numpys in [(3, np.int64(3)), ("a", np.str_("a"))]:
        assert safe_broadcast_str("x", tag=numpys if rank else plain) == "x"
