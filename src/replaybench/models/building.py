"""Networks by name, or from a user's function."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from replaybench.errors import ReplayBenchError, one_line, unknown_name
from replaybench.models.classifiers import MLP, CosineHead, ResNet18, TwoLayerHead
from replaybench.models.outputs import LogitsOnly, logits_in
from replaybench.models.raven import RelAIR, RelBase, ScatteringLearner, SlotReasoner, SmallReasoner

Build = Callable[[tuple[int, ...], int], nn.Module]

# Each with the kinds of data that it takes.
MODELS: dict[str, tuple[Build, tuple[str, ...]]] = {
    "mlp": (MLP, ("images", "features")),
    "resnet18": (ResNet18, ("images",)),
    "rel-base": (lambda shape, _: RelBase(shape), ("puzzles",)),
    "rel-air": (lambda shape, _: RelAIR(shape), ("puzzles",)),
    "scl": (lambda shape, _: ScatteringLearner(shape), ("puzzles",)),
    "raven-small": (lambda shape, _: SmallReasoner(shape), ("puzzles",)),
    "raven-slots": (lambda shape, _: SlotReasoner(shape), ("puzzles",)),
}

_OTHER_HEADS = {"cosine": CosineHead, "mlp": TwoLayerHead}


def built_in(name: str, kind: str, head: str) -> Build:
    if kind == "text":
        raise ReplayBenchError("text needs a pretrained model: give --encoder NAME, or --model hf:NAME to fine-tune it")
    if name not in MODELS:
        raise unknown_name("model", name, [*MODELS, "hf:NAME", "my_file.py:build"])
    build, kinds = MODELS[name]
    if kind not in kinds:
        raise ReplayBenchError(f"model {name} takes {' or '.join(kinds)}, not {kind}")

    def with_other_head(shape: tuple[int, ...], n_classes: int) -> nn.Module:
        model = build(shape, n_classes)
        model.head = _OTHER_HEADS[head](model.get_parameter("head.weight").shape[1], n_classes)
        return model

    return with_other_head if head in _OTHER_HEADS else build


def checked_build(build: Build, name: str, pair: torch.Tensor, width: int | None) -> nn.Module:
    """Builds a model and tries it on two samples, so that a mismatch shows before training.

    It comes back on the CPU, wherever its builder put it, and the run then moves it to the run's device.
    """
    shape = tuple(pair.shape[1:])
    try:
        model = build(shape, width or 0)
        if not isinstance(model, nn.Module):
            raise ReplayBenchError(f"it returned {type(model).__name__}, not an nn.Module")
        model.cpu().eval()
        with torch.no_grad():
            outputs = model(pair)
        found = getattr(logits_in(outputs), "shape", None)
        model = model if isinstance(outputs, torch.Tensor) else LogitsOnly(model)
        if width and found != (2, width):
            raise ReplayBenchError(f"it must give logits shaped (2, {width}) for two samples, not {found}")
        if not any(weight.requires_grad for weight in model.parameters()):
            raise ReplayBenchError("it has no parameter to train")
    except Exception as error:
        raise ReplayBenchError(f"model {name} does not work on inputs shaped {shape}: {one_line(error)}") from error
    model.train()
    return model


def treats_samples_alike(model: nn.Module) -> bool:
    """True if a sample's logits depend on neither its batch nor the mode. Only our own networks can be known to."""
    ours = type(model) in (MLP, SmallReasoner)
    return ours and not any(isinstance(module, _NormBase | _DropoutNd) for module in model.modules())
