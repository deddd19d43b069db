"""What passes between the parts of a step. Only arrays change from one step of a task to the next."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.random import Generator

Array = Any  # NumPy's as the host prepares it. An engine may send it to the device as a tensor.
Augmentation = dict[str, Array]


@dataclass
class PlannedDraw:
    """Stored items, of which `wanted` are replayed."""

    slots: Array
    rows: Array
    wanted: int
    augmentation: Augmentation
    noise: list[Array] | None = None  # For the strategy; None if it has chosen already.
    # For `account`, which may come after other items have taken these slots.
    columns: dict[str, np.ndarray] = field(default_factory=dict, compare=False)
    number: int = field(default=0, compare=False)


@dataclass
class StepPlan:
    task: int
    is_base: bool
    is_last_update: bool
    rows: Array
    augmentation: Augmentation
    seen_classes: Array
    draws: list[PlannedDraw]
    slots: Array | None  # Where the new items go.
    average_share: Any
    # For a source that needs the model on the host, and so draws during `update`.
    rng: Generator | None = field(compare=False)


@dataclass
class StepOutcome:
    chosen: list[Array]  # Positions within each planned draw.
    flops: dict[str, float]
