"""What `recommend` concludes."""

from dataclasses import dataclass
from typing import Any

from replaybench.experiments.findings import Findings
from replaybench.training.run import Run

FIRST_SEED = 3000  # A race shares no seed with its tuning, or with a later `compare` that tests its advice.
UNMEASURED = "Nothing was measured on your data; give a budget to test this."


@dataclass(frozen=True)
class Advice:
    choice: str
    reason: str
    settings: dict[str, Any]  # The keywords that make `run`. For a language model, those of `trainer_for`.
    run: Run | None  # A language model has none.
    is_decided: bool = False  # If not, the choice is only where to start.
    findings: Findings | None = None  # None if nothing was run.
    suits_classifier: bool = False  # Whether an `IncrementalClassifier` can stand in for the choice.
