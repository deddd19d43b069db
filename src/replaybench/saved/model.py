"""What `load_model` returns."""

import math
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from replaybench.errors import ReplayBenchError, shown
from replaybench.models.building import as_built
from replaybench.saved.description import Description
from replaybench.saved.samples import Reader
from replaybench.saved.scoring import Scorer
from replaybench.spec import Spec
from replaybench.targets import TARGETS
from replaybench.training.scaling import Scaling, moved

_VALUES_IN_A_PASS = 200_000
_PRETRAINED_BATCH = 32


class SavedModel:
    """A run's model as it was last tested, behind the preparation that its inputs had in the run.

    Get one from `load_model`.

    Attributes:
        names: What each column of `scores` stands for, such as the classes.
        columns: The columns that the run read from its table, in their order.
        tasks: The names of the run's tasks.
        network: The torch module, which takes prepared inputs.
        folder: The folder that holds the model's files.
    """

    def __init__(
        self,
        folder: Path,
        saved: Description,
        spec: Spec,
        reader: Reader,
        scorer: Scorer,
        extras: dict[str, Any],
        device: torch.device,
    ) -> None:
        self.folder, self.network = folder, as_built(scorer.model)
        self.names, self.tasks = list(saved.names), [task.name for task in saved.tasks]
        self.columns = [column.name for column in saved.intake.columns] or list(saved.intake.fields)
        self._saved, self._spec, self._target = saved, spec, TARGETS[saved.target]
        self._reader, self._scaling, self._scorer = reader, Scaling(**extras["scaling"]), scorer
        self._target_scale, self._origins, self._device = extras["target_scale"], extras["origins"], device
        by_inputs = min(1024, max(16, _VALUES_IN_A_PASS // math.prod(saved.input_shape)))
        is_pretrained = saved.base or saved.intake.encoder
        self._batch = self._target.samples_in_a_pass or (_PRETRAINED_BATCH if is_pretrained else by_inputs)

    def __repr__(self) -> str:
        return f"<model saved in {self.folder}>"

    def predict(self, X: Any, task: Any = None) -> np.ndarray:
        """For each sample: its class's name, its quantities, a list of its tags, or the token that follows it.

        The `task`, given once or for each sample, is for a run with `test_mask=task` or with moved pixels.
        """
        scores = self.scores(X, task)
        if self._target.is_sequence:
            return np.array(self._reader.words(scores.argmax(1).tolist()), object)
        names = np.array(self.names, object)
        if self._target.has_classes:
            return np.where(np.isfinite(scores.max(1)), names[scores.argmax(1)], np.array(None))
        if self._target.has_tags:
            return np.fromiter((names[row > 0].tolist() for row in scores), object)
        return scores[:, 0] if len(names) == 1 else scores

    def scores(self, X: Any, task: Any = None) -> np.ndarray:
        """Shaped (samples, len(names)): what `predict` decides by. A class that cannot be predicted has -inf."""
        samples = self._reader.samples(X)
        tasks = self._tasks_of(task, len(samples))
        groups = {number: np.flatnonzero(tasks == number) for number in np.unique(tasks).tolist()}
        parts = [
            self._reader.mapped(samples, rows, partial(self._scores_of, task=number), self._batch)
            for number, rows in groups.items()
        ]
        scores = np.concatenate(parts)[np.argsort(np.concatenate(list(groups.values())))]
        if len(broken := np.flatnonzero(~(scores.max(1) < np.inf))):
            raise ReplayBenchError(f"the model's outputs for X[{broken[0]}] are NaN or infinite; check that sample")
        return scores

    @torch.no_grad()
    def _scores_of(self, raw: np.ndarray, task: int) -> np.ndarray:
        x = torch.tensor(raw, device=self._device)
        if self._origins is not None:
            x = moved(x, self._origins[task].expand(len(x), -1))
        scores = self._scorer(self._scaling(x), task)
        if self._target.is_sequence:
            scores = scores[torch.arange(len(x)), (x >= 0).sum(1) - 1]
        if self._target_scale is not None:
            mean, spread = self._target_scale
            scores = scores * spread + mean
        found = scores.cpu().numpy()
        allowed = {"seen": self._saved.seen_classes, "task": self._saved.tasks[task].classes}.get(self._spec.test_mask)
        return found if allowed is None else np.where(np.isin(np.arange(found.shape[1]), allowed), found, -np.inf)

    def _tasks_of(self, task: Any, count: int) -> np.ndarray:
        if self._spec.test_mask != "task" and self._origins is None:
            if task is not None:
                raise ReplayBenchError("this model was tested without being told the task, so leave out `task`")
            return np.zeros(count, int)
        if task is None:
            setting = "test_mask=task" if self._origins is None else f"scenario={self._spec.scenario}"
            raise ReplayBenchError(
                f"this model was tested with {setting}, so it needs each sample's task; give as `task` a number "
                f"from 0 to {len(self.tasks) - 1} or a name from {shown(self.tasks)}, once or for each sample"
            )
        task = task.tolist() if hasattr(task, "tolist") else task
        if isinstance(task, str) or not isinstance(task, Iterable):
            return np.full(count, self._number_of(task))
        if len(tasks := list(task)) != count:
            raise ReplayBenchError(f"`task` has {len(tasks):,} entries, but there are {count:,} samples")
        return np.array([self._number_of(each) for each in tasks])

    def _number_of(self, task: Any) -> int:
        if isinstance(task, str) and task in self.tasks:
            return self.tasks.index(task)
        if isinstance(task, int | np.integer) and not isinstance(task, bool):
            if str(task) in self.tasks and self.tasks.index(str(task)) != task:
                raise ReplayBenchError(
                    f"the task {task} may be a name or a place among {shown(self.tasks)}; give the name, as a string"
                )
            if 0 <= task < len(self.tasks):
                return int(task)
        raise ReplayBenchError(
            f"the task {shown(task)} is no number from 0 to {len(self.tasks) - 1}, and none of {shown(self.tasks)}"
        )
