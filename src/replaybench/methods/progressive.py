"""Progressive networks: nothing is replayed and nothing is forgotten, but testing needs the task."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from replaybench.data.dataset import Dataset
from replaybench.methods.base import Method
from replaybench.models.classifiers import MLP
from replaybench.models.progressive import Columns
from replaybench.spec import Spec

_MOST_TASKS = 32  # The adapters grow with its square, and then take 0.7 GB.


class Progressive(Method):
    summary = "one pass, with a new column for each task beside the frozen ones; needs test_mask=task"
    source = None
    needs_classes, needs_host = True, False

    model: Columns

    def network(self, build: Callable[[], nn.Module], settings: Spec, dataset: Dataset) -> nn.Module:
        first = build()
        assert isinstance(first, MLP)
        return Columns(first, settings.task_count)

    def enter_task(self, task: int) -> bool:
        self.model.task = task
        return True

    def further_networks(self) -> list[nn.Module]:
        return list(self.model.columns)[1:]

    def as_tested_on(self, task: int, model: nn.Module) -> Callable[[Tensor], Tensor]:
        return partial(model, task=task)

    def conflict(self, settings: Spec) -> str | None:
        faults = {
            "needs to know where tasks end, which a blurry stream does not tell": settings.scenario == "blurry",
            f"has columns of mlp only, not of {settings.model}; set model=mlp": settings.model != "mlp",
            "needs the task at test time; set test_mask=task": settings.test_mask != "task",
            "has linear heads only; set head=linear": settings.head != "linear",
            "runs in float32 only; set precision=float32": settings.precision != "float32",
            "shares no base initialisation; set epochs in place of base_epochs": settings.base_epochs > 0,
            f"takes at most {_MOST_TASKS} tasks, not {settings.task_count}": settings.task_count > _MOST_TASKS,
        }
        return next((f"method=progressive {fault}" for fault, holds in faults.items() if holds), None)
