"""A result as TensorBoard events."""

import io
import json
import textwrap
import time
from pathlib import Path

from replaybench.analysis.results import Result, curve_of, holds_losses
from replaybench.errors import ReplayBenchError
from replaybench.files import write_atomically


def require_tensorboard() -> None:
    """For a command to call before it trains, so that a missing extra does not waste a run."""
    try:
        import tensorboard.summary.writer.record_writer  # noqa: F401
    except ImportError as error:
        raise ReplayBenchError("TensorBoard logging needs: pip install 'replaybench[tensorboard]'") from error


def write_events(result: Result, folder: Path) -> None:
    """Write the run to `folder`/<id>/, replacing its earlier events. Steps count the stream's samples."""
    require_tensorboard()
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.text.summary_v2 import text_pb
    from tensorboard.summary.writer.record_writer import RecordWriter

    now = time.time()
    # TensorBoard renders text as Markdown, where an indented block is shown as it is.
    settings = textwrap.indent(json.dumps({"status": result["status"], **result["spec"]}, indent=2), "    ")
    events = [
        Event(wall_time=now, file_version="brain.Event:2"),
        Event(wall_time=now, summary=text_pb("spec", settings)),
    ]
    for step, scalars in _scalars(result):
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        events.append(Event(wall_time=now, step=step, summary=Summary(value=values)))
    content = io.BytesIO()
    writer = RecordWriter(content)
    for event in events:
        writer.write(event.SerializeToString())
    write_atomically(Path(folder, result["id"], "events.out.tfevents.replaybench"), content.getvalue())


def _scalars(result: Result) -> list[tuple[int, dict[str, float]]]:
    steps, measure = [], "loss" if holds_losses(result) else "accuracy"
    for point, figures in zip(result["curve"], curve_of(result), strict=True):
        by_task = {f"{measure}/task_{task:02}": value for task, value in enumerate(figures, start=1)}
        steps.append((point["samples"], {f"{measure}/seen_tasks": sum(figures) / len(figures), **by_task}))
    final = {f"{part}/{name}": value for part in ("metrics", "cost") for name, value in result[part].items()}
    return [*steps, (steps[-1][0] if steps else 0, final)]
