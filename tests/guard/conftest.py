import pytest

import features
from guard.helpers import Job


def pytest_runtest_setup(item):
    features.require(features.GUARD, features.GUARDS_NEED)


@pytest.fixture
def job(tmp_path):
    yield (job := Job(tmp_path))
    print(job.log)
