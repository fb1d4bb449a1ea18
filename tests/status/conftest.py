import pytest


@pytest.fixture
def live(tmp_path, monkeypatch):
    """The runtime folder of this test's jobs, and the only one that the commands look in."""
    monkeypatch.setenv("COMMCHECK_RUNTIME_DIR", str(tmp_path / "live"))
    return tmp_path / "live"
