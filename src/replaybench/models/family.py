"""What a family of models declares. `families.py` lists them, and no layer above it tests a model's name."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from replaybench.data.dataset import Dataset
from replaybench.data.scenarios import Task
from replaybench.errors import ReplayBenchError
from replaybench.models.building import Build
from replaybench.models.classifiers import CosineHead, ResNet18, TwoLayerHead
from replaybench.spec import Spec


class RunOfFamily(Protocol):
    @property
    def spec(self) -> Spec: ...

    @property
    def dataset(self) -> Dataset: ...

    @property
    def tasks(self) -> list[Task]: ...

    @property
    def device(self) -> torch.device: ...


class Family:
    """The base class is also the family of users' models, whose builders are sent to the workers with the run."""

    summary = "your own builder"
    reads: tuple[str, ...] = ()  # Settings that apply only to families that read them.
    starts_blank = False
    is_pretrained = False
    allows_fused_optimizer = False  # It needs dense weights and gradients, which a user's model may lack.
    test_batch: int | None = None  # By default it follows from the size of the inputs.

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    def conflict(self, spec: Spec, dataset: Dataset) -> str | None:
        return None

    def builder(self, spec: Spec, dataset: Dataset) -> Build | None:
        """None if the builder is sent with the run."""
        return None

    def travelling_builder(self, spec: Spec, dataset: Dataset) -> tuple[Build, str] | None:
        """A builder that is made once and sent to the workers, and the revision that stands for it in ids."""
        return None

    def name_in_ids(self, name: str) -> str:
        return name.split(".py:")[-1]

    def prepare(self, run: RunOfFamily, on_step: Callable[[], None]) -> None:
        """Work that runs share and that is cached, done before any of them starts. `on_step` may raise."""

    def work_before(self, runs: Sequence[RunOfFamily]) -> str | None:
        """What `prepare` has yet to do for these runs, in words."""
        return None

    def finish(self, model: nn.Module, run: RunOfFamily) -> None:
        """Called on the model that a run trains, once it is on its device."""

    def beside_weights(self, model: nn.Module) -> Any:
        """What a saved model needs that its `state_dict()` lacks, as plain data."""
        return None

    def restore(self, model: nn.Module, beside_weights: Any) -> None:
        """Called on a saved model that is being opened, if `beside_weights` gave anything."""


class BuiltIn(Family):
    starts_blank = allows_fused_optimizer = True

    def __init__(self, summary: str, network: Build, kinds: tuple[str, ...]) -> None:
        """`kinds` are those of the data that it takes."""
        self.summary, self.network, self.kinds = summary, network, kinds

    def builder(self, spec: Spec, dataset: Dataset) -> Build:
        if dataset.kind == "text":
            raise ReplayBenchError(
                "text needs a pretrained model: give --encoder NAME, or --model hf:NAME to fine-tune it"
            )
        if dataset.kind not in self.kinds:
            raise ReplayBenchError(f"model {spec.model} takes {' or '.join(self.kinds)}, not {dataset.kind}")
        return self.network


class WithChoiceOfHead(BuiltIn):
    def __init__(self, summary: str, network: Build, kinds: tuple[str, ...], **keywords: str) -> None:
        """`keywords` are the network's further arguments, each with the setting that gives it."""
        super().__init__(summary, network, kinds)
        self.keywords, self.reads = keywords, ("head", "scr_head", *keywords.values())

    def builder(self, spec: Spec, dataset: Dataset) -> Build:
        arguments = {keyword: getattr(spec, setting) for keyword, setting in self.keywords.items()}
        build = partial(super().builder(spec, dataset), **arguments)
        head = {"cosine": CosineHead, "mlp": TwoLayerHead}.get(
            spec.head if spec.scr_head == "linear" else spec.scr_head
        )
        if head is None:
            return build

        def with_other_head(shape: tuple[int, ...], n_classes: int) -> nn.Module:
            model = build(shape, n_classes)
            model.head = head(model.get_parameter("head.weight").shape[1], n_classes)
            return model

        return with_other_head


class WithFastLayout(WithChoiceOfHead):
    def finish(self, model: nn.Module, run: RunOfFamily) -> None:
        if run.spec.fast_paths and isinstance(model, ResNet18):  # It may be a tiny stand-in; see `matching.py`.
            model.use_fast_layout()
