"""What passes between the parts of a step.

Arrays are NumPy's as the host prepares them, and an engine may send them to the device. Fields that do not count in
comparisons stay on the host. Any other value is frozen into a graph, so plans that differ in one get two graphs.
"""

from dataclasses import dataclass, field

from numpy.random import Generator

from replaybench.selection.arrays import Array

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
    ids: Array = field(default=None, compare=False)
    number: int = field(default=0, compare=False)


@dataclass
class StepPlan:
    task: int  # As the learner is told it.
    is_base: bool
    is_last_update: bool
    stores: bool  # A batch is stored once, however many updates and epochs it gets.
    wanted: int  # Items in a draw.
    rows: Array
    augmentation: Augmentation
    seen_classes: Array
    draws: list[PlannedDraw]
    slots: Array | None  # Where the new items go.
    average_share: Array | None
    # For a source that needs the model on the host, and so draws during `update`.
    rng: Generator | None = field(compare=False)
    number: int = field(compare=False)  # Of the update, counted over the whole run.


@dataclass
class StepOutcome:
    chosen: list[Array]  # Positions within each planned draw.
    flops: dict[str, float]
