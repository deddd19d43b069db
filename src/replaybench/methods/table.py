"""The table of learners."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Method:
    summary: str
    # stream: one pass. epochs: several over the new task. cumulative: over all tasks so far. buffer: over the buffer.
    schedule: Literal["stream", "epochs", "cumulative", "buffer"]
    source: Literal["buffer", "generator"] | None = None
    restarts: bool = False  # A new network is trained for each task.

    @property
    def replays(self) -> bool:
        return self.schedule == "stream" and self.source is not None


METHODS = {
    "replay": Method("one pass, with samples replayed from a buffer (partial replay)", "stream", "buffer"),
    "generative": Method("one pass, with samples replayed from a VAE", "stream", "generator"),
    "finetune": Method("one pass without replay; the lower bound", "stream"),
    "finetune-batch": Method("several epochs on each new task, without replay", "epochs"),
    "distillation": Method("as finetune-batch, kept near the last task's predictions", "epochs"),
    "ewc": Method("as finetune-batch, kept near the last task's weights", "epochs"),
    "cumulative": Method("carries on training on all the data so far", "cumulative"),
    "offline": Method("a new network on all the data so far; the upper bound", "cumulative", restarts=True),
    "gdumb": Method("a new network on a class-balanced buffer alone", "buffer", "buffer", restarts=True),
}
