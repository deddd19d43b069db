import pytest


@pytest.fixture(autouse=True)
def without_collecting_garbage(monkeypatch):
    """The frameworks collect garbage in every training, which takes longer than training a tiny model."""
    monkeypatch.setattr("gc.collect", lambda *_: 0)
