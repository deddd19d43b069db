"""What a Trainer measures on samples that it never replays, and what it says of them when training ends."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from replaybench.analysis.text import counted
from replaybench.integrations.host import is_stream
from replaybench.pretrained.drift import drift_from_records
from replaybench.pretrained.successors import Record
from replaybench.randomness import Streams

_MOST_ROWS = 32
_FEWEST_ROWS = 8
_ROWS_FOR_EACH_HELD_OUT = 20


@dataclass
class AnswerMeter:
    """Compares the model with the record of its answers before training."""

    records: list[Record]

    def measure(self, model: Any, loss_on: Callable[[list[int]], float]) -> dict[str, float]:
        kl, changed = drift_from_records(model, self.records)
        return {"drift_kl": kl, "drift_changed": changed / len(self.records)}

    def summary(self, figures: Mapping[str, float]) -> str:
        count = len(self.records)
        return (
            f"On {counted(count, 'request')} that were never replayed, about {round(figures['drift_changed'] * count)} "
            f"of the answers changed in kind, and the KL divergence went from 0 to {figures['drift_kl']:.3f} nats per "
            "token. To read old and new answers side by side, save the model and run: replaybench drift BASE TUNED"
        )


@dataclass
class LossMeter:
    """Follows the trainer's loss on some rows of the replay_dataset."""

    rows: list[int]
    before: float | None = None

    def measure(self, model: Any, loss_on: Callable[[list[int]], float]) -> dict[str, float]:
        if not self.rows:
            return {}
        loss = loss_on(self.rows)
        self.before = loss if self.before is None else self.before
        return {"held_out_loss": loss, "held_out_loss_before": self.before}

    def summary(self, figures: Mapping[str, float]) -> str:
        if not self.rows:
            return (
                "Forgetting was not measured, since no old samples could be held out; replay_loss is a training loss. "
                "To measure it, give other old samples as an eval_dataset."
            )
        return (
            f"On {len(self.rows)} old rows that were never replayed, the loss went from "
            f"{figures['held_out_loss_before']:.3f} before training to {figures['held_out_loss']:.3f}."
        )


def rows_to_hold_out(dataset: Any) -> list[int]:
    """The same for every seed. Small data sets need every row, and a stream has no row numbers."""
    size = 0 if dataset is None or is_stream(dataset) else len(dataset)
    count = min(_MOST_ROWS, size // _ROWS_FOR_EACH_HELD_OUT)
    return (
        sorted(Streams(0).at("held out").choice(size, count, replace=False).tolist()) if count >= _FEWEST_ROWS else []
    )


def meter_from(state: Mapping[str, Any]) -> AnswerMeter | LossMeter:
    """The inverse of `vars`."""
    return AnswerMeter(**state) if "records" in state else LossMeter(**state)
