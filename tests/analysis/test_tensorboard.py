import sys

import pytest
from analysis.synthetic import result

from replaybench.analysis.tensorboard import write_events
from replaybench.errors import ReplayBenchError


def test_tensorboard_reads_a_run_once_however_often_it_was_written(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = result(accuracy=0.5)
    write_events(run, tmp_path)
    write_events(run, tmp_path)
    events = reader.EventAccumulator(str(tmp_path / run["id"])).Reload()
    curve = [(event.step, event.value) for event in events.Scalars("accuracy/seen_tasks")]
    assert curve == [(100, 1), (200, 0.5)]
    assert [(event.step, event.value) for event in events.Scalars("metrics/forgetting")] == [(200, 0.25)]


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.summary.writer.record_writer", None)
    with pytest.raises(ReplayBenchError, match=r"replaybench\[tensorboard\]"):
        write_events(result(), tmp_path)
