"""Measuring the floating-point operations of a pass: those of its matrix products and convolutions."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.hooks import RemovableHandle

from replaybench.selection.isolation import evaluation_copy, kept_random_state, tensors_in


def flops_of(work: Callable[[], object]) -> int:
    counter = FlopCounterMode(
        display=False, custom_mapping={torch.ops.aten.convolution_backward: _convolution_backward}
    )
    # The counter cannot see into the fused kernels for recurrent layers and attention.
    fuses, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False  # type: ignore[assignment]
    try:
        with kept_random_state(), sdpa_kernel(SDPBackend.MATH), counter:
            work()
    finally:
        torch.backends.mkldnn.enabled = fuses
    return counter.get_total_flops()


def _convolution_backward(output: torch.Size, inputs: torch.Size, weight: torch.Size, *rest: Any, **_: Any) -> int:
    """Each gradient costs one forward pass. Torch's own formula ignores groups."""
    is_transposed, wanted = rest[4], rest[7]
    return 2 * math.prod(inputs if is_transposed else output) * math.prod(weight[1:]) * (wanted[0] + wanted[1])


def prices_of(model: nn.Module, *pair: torch.Tensor) -> dict[str, int]:
    """FLOPs per sample of each kind of pass, from the model's arguments for two samples."""
    twin: Any = evaluation_copy(model).cpu()
    passes = {"forward": lambda: twin(*pair)}
    if any(weight.requires_grad for weight in twin.parameters()):
        passes["training"] = lambda: twin(*pair).sum().backward()
    if hasattr(twin, "replay_features"):
        passes["embedding"] = lambda: twin.replay_features(*pair)
    return {kind: flops_of(work) // 2 for kind, work in passes.items()}


class OtherNetworks:
    """The FLOPs of networks that a user's part runs by itself, such as a teacher or a projection head.

    A module is priced once for each shape of its arguments, on a copy, so that counting changes no result.
    """

    def __init__(self) -> None:
        self._prices: WeakKeyDictionary[nn.Module, dict[object, int]] = WeakKeyDictionary()
        self.is_inside_one = False  # Passes made inside such a network are in its price already.

    @contextmanager
    def counted(self, counts: Callable[[nn.Module], bool], add: Callable[[int], None]) -> Iterator[None]:
        """Gives `add` the FLOPs of each outermost call of a module that `counts`. A backward pass costs two more."""
        outermost: RemovableHandle | None = None

        def begin(module: nn.Module, arguments: Any) -> None:
            nonlocal outermost
            if outermost is None:
                self.is_inside_one = counts(module)
                # A global hook that takes keywords leaves a trace in torch after its removal, so this is a local one.
                outermost = nn.Module.register_forward_hook(module, end, with_kwargs=True, always_call=True)

        def end(module: nn.Module, arguments: Any, keywords: Any, output: Any = None) -> None:
            nonlocal outermost
            if outermost is None:
                return
            outermost.remove()
            try:
                if self.is_inside_one and output is not None:  # After an error there is no output.
                    add(price := self._price(module, arguments, keywords))
                    for tensor in [tensor for tensor in tensors_in(output) if tensor.requires_grad][:1]:
                        tensor.register_hook(lambda gradient: add(2 * price))
            finally:
                outermost, self.is_inside_one = None, False

        with register_module_forward_pre_hook(begin):
            yield

    def _price(self, module: nn.Module, arguments: Any, keywords: Any) -> int:
        prices = self._prices.setdefault(module, {})
        if (shapes := tuple(tensor.shape for tensor in tensors_in([arguments, keywords]))) not in prices:
            with torch.no_grad():
                prices[shapes] = flops_of(partial(evaluation_copy(module), *arguments, **keywords))
        return prices[shapes]
