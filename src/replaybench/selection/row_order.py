"""Finding out whether a layer's rows are in the samples' order. A model may sort them, by length or task, and back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from replaybench.selection.access import recurrent_gradients
from replaybench.selection.isolation import isolated

_MOVERS = ("index_", "gather", "scatter", "masked_scatter", "take", "flip", "roll", "cat", "concat", "stack", "vstack")


class RowWatch(TorchFunctionMode):
    """Notes the operations that may have put values into other rows."""

    def __init__(self) -> None:
        super().__init__()
        # For each such operation: its row index or None, and the number of rows that it indexed.
        self.moves: list[tuple[Any, int]] = []

    def has_moved(self, since: int = 0) -> bool:
        return not all(
            isinstance(rows, Tensor) and rows.flatten().tolist() == list(range(n)) for rows, n in self.moves[since:]
        )

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__getitem__", "__setitem__"):
            rows = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
            if hasattr(rows, "__len__") and args[0].ndim:
                self.moves.append((rows, len(args[0])))
        elif name.startswith(_MOVERS):
            groups = (each if isinstance(each, tuple | list) else [each] for each in (*args[1:], *kwargs.values()))
            dimensions = {value for group in groups for value in group if isinstance(value, int)}
            if min(dimensions, default=0) in (0, -2):
                self.moves.append((None, 0))
        return func(*args, **kwargs)


def keeps_row_order(model: nn.Module, layer: nn.Module, forward: Callable[[], Tensor]) -> bool:
    """Runs one more pass, whose gradients show which of the layer's rows each row of the result comes from."""
    outputs: list[Tensor] = []

    def follow(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        torch.set_grad_enabled(True)  # Only from here on, so that the layers before keep nothing.
        outputs.append(output if output.requires_grad else output.detach().float().requires_grad_())
        return outputs[-1].to(output.dtype, copy=True)

    with isolated(model), recurrent_gradients(model), torch.no_grad(), layer.register_forward_hook(follow):
        result = forward()
    n = len(result)
    weights = torch.arange(result.numel(), device=result.device).cos().view(result.shape)
    for bit in range((n - 1).bit_length() if result.requires_grad else 0):
        has_bit = (torch.arange(n, device=result.device) >> bit & 1).bool()
        for chosen in (has_bit, ~has_bit):
            cotangent = (weights * chosen.view(n, *[1] * (result.ndim - 1))).to(result.dtype)
            for part in torch.autograd.grad(result, outputs, cotangent, retain_graph=True, allow_unused=True):
                if part is not None and len(part) % n == 0 and part.reshape(n, -1)[~chosen].nan_to_num(0).any():
                    return False
    return True
