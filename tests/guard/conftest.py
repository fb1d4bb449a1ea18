import pytest

import features
from guard.helpers import Job


def pytest_runtest_setup(item):
    if not features.GUARD:
        pytest.skip(features.needs_guard.kwargs["reason"])


@pytest.fixture
def job(tmp_path):
    yield (job := Job(tmp_path))
    print(job.log)
