"""Reading the inside of a model during one forward pass."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from replaybench.errors import ReplayBenchError, unknown_name
from replaybench.selection.row_order import RowWatch, keeps_row_order
from replaybench.selection.tracing import HeadTrace

# Models whose logits were seen to be exactly their last linear layer's output. They need no tracing.
_PLAIN: WeakSet[nn.Module] = WeakSet()


@dataclass
class HeadPass:
    """A forward pass, as seen from the linear layers that its logits came from."""

    heads: list[nn.Linear]
    inputs: list[Tensor]  # The heads' inputs, without repeats.
    logits: Tensor
    head_gives_logits: bool
    remedy: str
    keeps_row_order: Callable[[], bool] | None = None  # A test, given only if the model may reorder its rows.

    @property
    def features(self) -> Tensor:
        features, n = self.inputs[0], len(self.logits)
        if len(self.inputs) > 1:
            raise ReplayBenchError(f"the model's heads take different inputs, so none is its last layer; {self.remedy}")
        if n > 1 and not self.head_gives_logits and len(features) % n:
            raise ReplayBenchError(f"the model's last layer saw {len(features)} rows for {n} samples; {self.remedy}")
        if n > 1 and self.keeps_row_order and not self.keeps_row_order():
            raise ReplayBenchError(f"the model's last layer does not see the samples in their order; {self.remedy}")
        return features

    @property
    def width(self) -> int:
        if len({features.shape[-1] for features in self.inputs}) > 1:
            raise ReplayBenchError(f"the model's heads differ in width, so none is its last layer; {self.remedy}")
        return self.inputs[0].shape[-1]


def through_head(model: nn.Module, forward: Callable[[], Tensor], remedy: str) -> HeadPass:
    last: list[Any] = []
    trace, watch = (None, None) if model in _PLAIN else (HeadTrace(), RowWatch())
    moves: dict[nn.Module, int] = {}  # How many row moves the watch had seen when each layer first ran.

    def record(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        last[:] = layer, inputs[0], output, None if output.is_inference() else output._version
        if trace and watch:
            trace.record(layer, inputs[0], output)
            moves.setdefault(layer, len(watch.moves))

    linear = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
    with (
        _hooked(layer.register_forward_hook(record) for layer in linear),
        trace or nullcontext(),
        watch or nullcontext(),
    ):
        logits = forward()
    if last:
        head, features, output, version = last
        same = logits.data_ptr() == output.data_ptr() and logits.numel() == output.numel() and logits.is_contiguous()
        if same and version is not None and version == output._version:
            _PLAIN.add(model)
            return HeadPass([head], [features], logits, True, remedy)
    if trace is None or watch is None:
        _PLAIN.discard(model)
        return through_head(model, forward, remedy)
    heads, inputs, has_other_paths = trace.heads_of(logits)
    if not heads:
        raise ReplayBenchError(f"the model has no nn.Linear as its last layer; {remedy}")
    if has_other_paths and remedy:
        raise ReplayBenchError(
            f"the logits of {type(model).__name__} also have a path around its last nn.Linear, "
            f"so that layer may not be its head; {remedy}"
        )
    is_in_doubt = watch.has_moved(since=moves[heads[-1]]) or inputs[0].shape[:-1] != logits.shape[:1]
    check = partial(_keeps_row_order, model, heads[-1], forward) if is_in_doubt else None
    return HeadPass(heads, inputs, logits, False, remedy, check)


def _keeps_row_order(model: nn.Module, layer: nn.Module, forward: Callable[[], Tensor]) -> bool:
    with _hooked(iter(())):
        return keeps_row_order(model, layer, forward)


@contextmanager
def _hooked(hooks: Iterator[AbstractContextManager[Any]]) -> Iterator[None]:
    """Compiled code ignores hooks that are added later, so the pass runs uncompiled."""
    with ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(hook)
        if "torch._dynamo" in sys.modules:
            # If it is not loaded then nothing is compiled, and loading it takes seconds.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def head_under_scales(seen: HeadPass, scales: Tensor) -> Tensor:
    """The logits, shaped (samples, scales, classes), if the head's input were multiplied by each row of `scales`."""
    head, features, n = seen.heads[0], seen.features.flatten(0, -2), len(scales)
    is_plain = type(head) is nn.Linear and not (head._forward_hooks or head._forward_pre_hooks)
    if is_plain and head.out_features < len(features):
        # The weights are smaller than the features, so scale them instead, and apply all masks in one product.
        outputs = (features @ (scales[:, None] * head.weight).flatten(0, 1).T).view(len(features), n, -1)
        outputs = outputs if head.bias is None else outputs.add_(head.bias)
    else:
        outputs = head(features[:, None] * scales)
    return outputs.view(len(seen.logits), -1, n, head.out_features).transpose(1, 2).flatten(2)


def with_input_scaled(heads: list[nn.Linear], scale: Tensor, forward: Callable[[], Tensor]) -> Tensor:
    def scaled(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return inputs[0] * scale, *inputs[1:]

    with _hooked(head.register_forward_pre_hook(scaled) for head in heads):
        return forward()


def layer_output(model: nn.Module, name: str, forward: Callable[[], Tensor], n: int) -> Tensor:
    layers = {_uncompiled(path): layer for path, layer in model.named_modules()}
    if _uncompiled(name) not in layers:
        raise unknown_name("layer", name, filter(None, layers))
    outputs: list[Any] = []
    layer, watch = layers[_uncompiled(name)], RowWatch()

    def record(layer: nn.Module, inputs: Any, output: Any) -> None:
        # A copy, since an in-place activation may follow.
        outputs[:] = [output.clone() if isinstance(output, Tensor) else output]
        watch.moves.clear()

    with _hooked(iter([layer.register_forward_hook(record)])), watch:
        forward()
    if not outputs or not isinstance(outputs[0], Tensor):
        raise ReplayBenchError(f"layer {name!r} gave no tensor during the model's forward pass")
    if outputs[0].shape[:1] != (n,):
        raise ReplayBenchError(
            f"layer {name!r} gave shape {tuple(outputs[0].shape)} for {n} samples; name one that sees them all at once"
        )
    if watch.has_moved() and not _keeps_row_order(model, layer, forward):
        raise ReplayBenchError(
            f"layer {name!r} does not see the samples in their order; give features= a function of (model, samples)"
        )
    return outputs[0]


def _uncompiled(name: str) -> str:
    """A layer's name without the prefix that torch.compile adds."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")
