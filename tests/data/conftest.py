import pytest


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    monkeypatch.setenv("REPLAYBENCH_OFFLINE", "1")
