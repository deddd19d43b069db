"""Finding the linear layers that a model's logits come from. The last one to run may be one of several, or none."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_PRODUCTS = {"linear", "bilinear", "matmul", "__matmul__", "mm", "bmm", "addmm", "einsum", "cdist", "cosine_similarity"}
_READ_ONLY_THE_FIRST = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
_KEPT_INPUTS = 32 << 20  # Values. Holding every layer's input would take as much memory as training does.
_OTHER = -1  # Stands for a layer that is no nn.Linear, such as a cosine head.


class HeadTrace(TorchFunctionMode):
    """Follows, for each tensor, the latest layers that went into it."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: dict[int, frozenset[int]] = {}
        self._layers: list[Any] = []
        self._inputs: dict[int, Tensor] = {}

    def record(self, layer: nn.Module, features: Tensor, output: Tensor) -> None:
        call = len(self._layers)
        self._layers.append(layer)
        self._inputs[call], self._sources[_key(output)] = features, frozenset([call])
        older = {id(own): own.numel() for own in self._inputs.values() if own is not features}
        if sum(older.values()) > _KEPT_INPUTS:
            self._inputs = {number: own for number, own in self._inputs.items() if own is features}

    def heads_of(self, logits: Tensor) -> tuple[list[nn.Linear], list[Tensor]]:
        """The layers and their distinct inputs; none if anything else with weights had the last word."""
        calls = sorted(self._sources.get(_key(logits), ()))
        if not all(call in self._inputs for call in calls):
            return [], []
        inputs = {(own.data_ptr(), own.shape, own.stride()): own for own in map(self._inputs.__getitem__, calls)}
        distinct = list(inputs.values())
        distinct[1:] = [own for own in distinct[1:] if not own.equal(distinct[0])]
        return list(dict.fromkeys(self._layers[call] for call in calls)), distinct

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        written = list(_tensors(args[0] if name == "__setitem__" else result))
        if written:
            read = list(_tensors(args[:1] if name in _READ_ONLY_THE_FIRST else (args, kwargs)))
            takes_no_values = name.startswith("new_") or name.endswith("_like")
            sources = frozenset().union(*(() if takes_no_values else map(self._sources_of, read)))
            # A product with a fixed matrix, such as a mask or a map of classes, is no layer.
            is_fixed = name in ("matmul", "__matmul__", "mm") and sum(map(bool, map(self._sources_of, read))) == 1
            is_layer = name in _PRODUCTS and not (is_fixed and ((read[-1] == 0) | (read[-1] == 1)).all())
            for tensor in written:
                # Whole numbers and masks only route values, as a gate or a task's number does.
                carries = tensor.is_floating_point()
                self._sources[_key(tensor)] = sources | {_OTHER} if is_layer else sources if carries else frozenset()
        return result

    def _sources_of(self, tensor: Tensor) -> frozenset[int]:
        is_matrix = isinstance(tensor, nn.Parameter) and tensor.ndim > 1 and tensor.numel() > max(tensor.shape)
        return frozenset([_OTHER]) if is_matrix else self._sources.get(_key(tensor), frozenset())


def _key(tensor: Tensor) -> int:
    """Shared with its views, so that writing through one counts. A new tensor overwrites a dead one's entry."""
    return id(tensor if tensor._base is None else tensor._base)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)
