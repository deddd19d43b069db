"""What `recommend` returns."""

from dataclasses import dataclass
from typing import Any

from replaybench.experiments.findings import Findings
from replaybench.training.run import Run


@dataclass(frozen=True)
class Advice:
    """`settings` make `run`. `findings` is None if nothing was run."""

    choice: str
    reason: str
    settings: dict[str, Any]
    run: Run
    is_decided: bool = False  # If not, the choice is only where to start.
    findings: Findings | None = None


def usable(settings: dict[str, Any], run: Run) -> dict[str, Any]:
    """Without those that were meant for other arms, which `run` would refuse."""
    return {
        name: value for name, value in settings.items() if name not in run.unused or run.settings.get(name) is not None
    }
