import pytest

import chaos


@pytest.mark.parametrize("seed", range(4))
def test_random_calls_and_faults(seed):
    struck = chaos.run(seed, steps=100)
    assert struck["healthy"] > 50 and struck["flip"] and struck["tag"] and struck["argument"]
