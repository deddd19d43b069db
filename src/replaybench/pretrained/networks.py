"""`--model hf:NAME`: a pretrained network to fine-tune, whole or through LoRA."""

import gc
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal
from weakref import WeakSet

import torch
from torch import Tensor, nn

from replaybench.data.dataset import Dataset
from replaybench.errors import ReplayBenchError
from replaybench.models.building import Build
from replaybench.models.family import Family
from replaybench.pretrained.backbones import ImageFeatures, NextTokenLogits, TextFeatures
from replaybench.pretrained.hub import Pretrained, require, resolve
from replaybench.pretrained.loading import quietly, refuse_other_input
from replaybench.selection.isolation import PartlyFixed, kept_random_state
from replaybench.spec import Spec

PREFIX = "hf:"
_TRIAL_TOKENS = 16
_BUILT: WeakSet[nn.Module] = WeakSet()


class FromHub(Family):
    summary = "a pretrained model to fine-tune, from the Hugging Face Hub or a folder"
    reads = ("adapter", "lora_rank")
    is_pretrained = allows_fused_optimizer = True
    test_batch = 32  # A pretrained model needs much memory even for small inputs.

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        lr = 1e-3 if given.get("adapter") == "lora" or given.get("optimizer") == "sgd" else 1e-4
        return {"optimizer": "adamw", "lr": lr, "passes": "joint"}

    def travelling_builder(self, spec: Spec, dataset: Dataset) -> tuple[Build, str]:
        if dataset.kind not in ("tokens", "images"):
            raise ReplayBenchError(f"model {spec.model} takes text or images, but {dataset.name} holds {dataset.kind}")
        build = builder_for(resolve(spec.model.removeprefix(PREFIX)), spec, dataset)
        _try_once(build, dataset.x.shape[1:])
        return build, build.pretrained.revision

    def name_in_ids(self, name: str) -> str:
        return PREFIX  # An id holds the model's revision instead, so a renamed folder keeps its runs.


class FineTuned(PartlyFixed):
    """Its state leaves out the weights that LoRA froze, which the pretrained files hold."""

    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head
        # The names are noted now, because a teacher's copy later has all of its weights frozen.
        weights = self.named_parameters(remove_duplicate=False)
        self._frozen = {name for name, weight in weights if not weight.requires_grad}

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.backbone(x))

    def fixed_weights(self) -> list[Tensor]:
        return [weight for weight in map(self.get_parameter, self._frozen) if not weight.requires_grad]

    def state_dict(self, *arguments: Any, prefix: str = "", **options: Any) -> Any:
        state = super().state_dict(*arguments, prefix=prefix, **options)
        for name in self._frozen:
            del state[prefix + name]
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        frozen = {name: self.get_parameter(name) for name in self._frozen}
        return super().load_state_dict({**frozen, **state_dict}, strict, assign)


@dataclass(frozen=True)
class HubBuilder:
    pretrained: Pretrained
    kind: Literal["text", "images", "next-token"]
    lora_rank: int | None

    def __call__(self, input_shape: tuple[int, ...], n_outputs: int) -> nn.Module:
        if _BUILT:  # A finished run's model may be held by a reference cycle, which Python clears too seldom.
            gc.collect()
        backbone: Any
        head: nn.Module
        if self.kind == "next-token":
            backbone, head = NextTokenLogits(self.pretrained), nn.Identity()
        else:
            is_text = self.kind == "text"
            backbone = TextFeatures(self.pretrained) if is_text else ImageFeatures(self.pretrained, input_shape)
            with quietly(self.pretrained, f"take {self.kind}"), torch.no_grad():
                width = backbone(torch.zeros(1, *input_shape)[..., : _TRIAL_TOKENS if is_text else None]).shape[1]
            head = nn.Linear(width, n_outputs)  # Made before the adapters, so that LoRA leaves a seed's head alone.
        if self.lora_rank:
            _add_lora(backbone.model, self.lora_rank, self.pretrained.name)
        _BUILT.add(backbone)
        return FineTuned(backbone, head).train()


def builder_for(pretrained: Pretrained, spec: Spec, dataset: Dataset) -> HubBuilder:
    kind: Any = "next-token" if dataset.target == "next-token" else "text" if dataset.kind == "tokens" else "images"
    return HubBuilder(pretrained, kind, spec.lora_rank if spec.adapter == "lora" else None)


def _add_lora(model: nn.Module, rank: int, name: str) -> None:
    require("peft")
    from peft import LoraConfig, inject_adapter_in_model
    from transformers.pytorch_utils import Conv1D

    if not any(isinstance(layer, nn.Linear | Conv1D) for layer in model.modules()):
        raise ReplayBenchError(f"{name} has no linear layer for adapter=lora; leave that out to train all of it")
    is_transposed = any(isinstance(layer, Conv1D) for layer in model.modules())  # As in GPT-2.
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=is_transposed)
    inject_adapter_in_model(config, model)


@cache
def _try_once(build: HubBuilder, input_shape: tuple[int, ...]) -> None:
    """A model that cannot work is refused before any run starts."""
    refuse_other_input(build.pretrained, build.kind)
    with kept_random_state():
        build(input_shape, 2)
