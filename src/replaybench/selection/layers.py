"""Reading the inside of a model during one forward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from replaybench.errors import ReplayBenchError, unknown_name


@dataclass
class HeadPass:
    """A forward pass, as seen from the last linear layer that ran."""

    head: nn.Linear
    features: Tensor
    logits: Tensor
    head_gives_logits: bool


def through_head(model: nn.Module, forward: Callable[[], Tensor], remedy: str) -> HeadPass:
    last: list[Any] = []

    def record(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        last[:] = layer, inputs[0], output, None if output.is_inference() else output._version

    hooks = [layer.register_forward_hook(record) for layer in model.modules() if isinstance(layer, nn.Linear)]
    try:
        logits = forward()
    finally:
        for hook in hooks:
            hook.remove()
    if not last:
        raise ReplayBenchError(f"the model has no nn.Linear as its last layer; {remedy}")
    head, features, output, version = last
    untouched = version is not None and version == output._version
    same = logits.data_ptr() == output.data_ptr() and logits.numel() == output.numel() and logits.is_contiguous()
    return HeadPass(head, features, logits, untouched and same)


def head_under_scales(seen: HeadPass, scales: Tensor) -> Tensor:
    """The logits, shaped (samples, scales, classes), if the head's input were multiplied by each row of `scales`."""
    head, features, n = seen.head, seen.features.flatten(0, -2), len(scales)
    is_plain = type(head) is nn.Linear and not (head._forward_hooks or head._forward_pre_hooks)
    if is_plain and head.out_features < len(features):
        # The weights are the smaller thing to scale, and then all the masks take one product.
        outputs = (features @ (scales[:, None] * head.weight).flatten(0, 1).T).view(len(features), n, -1)
        outputs = outputs if head.bias is None else outputs.add_(head.bias)
    else:
        outputs = head(features[:, None] * scales)
    return outputs.view(len(seen.logits), -1, n, head.out_features).transpose(1, 2).flatten(2)


def with_head_input_scaled(head: nn.Module, scale: Tensor, forward: Callable[[], Tensor]) -> Tensor:
    with head.register_forward_pre_hook(lambda _, inputs: (inputs[0] * scale, *inputs[1:])):
        return forward()


def layer_output(model: nn.Module, name: str, forward: Callable[[], Tensor]) -> Tensor:
    layers = dict(model.named_modules())
    if name not in layers:
        raise unknown_name("layer", name, filter(None, layers))
    outputs: list[Any] = []

    def record(layer: nn.Module, inputs: Any, output: Any) -> None:
        # A copy, since an in-place activation may follow.
        outputs.append(output.clone() if isinstance(output, Tensor) else output)

    with layers[name].register_forward_hook(record):
        forward()
    if not outputs or not isinstance(outputs[-1], Tensor):
        raise ReplayBenchError(f"layer {name!r} gave no tensor during the model's forward pass")
    return outputs[-1]
