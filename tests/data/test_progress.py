import logging

import pytest

from replaybench.data import progress


@pytest.mark.parametrize(
    ("total", "lines"), [(8, ["Encoding: 25%", "Encoding: 62%"]), (None, ["Encoding: 2", "Encoding: 5"])]
)
def test_without_a_terminal_slow_work_is_logged_now_and_then(monkeypatch, caplog, total, lines):
    clock = [0]

    def slow():
        for item in range(8):
            clock[0] += 4
            yield item

    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    with caplog.at_level(logging.INFO, "replaybench"):
        assert list(progress.with_progress(slow(), "Encoding", total)) == list(range(8))
    assert caplog.messages == lines
