import pytest

from guard.helpers import Job


@pytest.fixture
def job(tmp_path):
    yield (job := Job(tmp_path))
    print(job.log)
