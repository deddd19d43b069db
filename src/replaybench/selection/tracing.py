"""Finding the linear layers that a model's logits come from. The last one to run may be one of several, or none."""

from collections.abc import Callable, Iterator
from typing import Any
from weakref import ref

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_PRODUCTS = {"linear", "bilinear", "matmul", "__matmul__", "mm", "bmm", "addmm", "einsum", "cdist", "cosine_similarity"}
_READ_ONLY_THE_FIRST = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
_ARITHMETIC = {"add", "iadd", "sub", "isub", "mul", "imul", "div", "truediv", "lerp", "max", "maximum", "logaddexp"}
# The most values to keep of earlier layers' inputs. Keeping them all would take as much memory as training does.
_KEPT_INPUTS = 32 << 20
# A tensor's sources are the numbers of the nn.Linear calls that it came from, and any of these markers.
_OTHER = -1  # A layer that is not an nn.Linear, such as a cosine head.
_APART = -2  # Layers gave different parts of the tensor, as the heads of different tasks do.
_STACKED = -3  # Layers' outputs were stacked. This becomes _APART unless the next operation averages them.


class HeadTrace(TorchFunctionMode):
    """Follows, for each tensor, the latest layers that went into it."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: dict[int, frozenset[int]] = {}
        self._layers: list[Any] = []
        self._inputs: dict[int, Tensor] = {}
        self._outputs: dict[int, ref[Tensor]] = {}
        self._fed_by: dict[int, int] = {}  # For a call that took an earlier call's output unchanged, that call.

    def record(self, layer: nn.Module, features: Tensor, output: Tensor) -> None:
        call = len(self._layers)
        self._layers.append(layer)
        for earlier in self._sources_of(features):
            if earlier in self._outputs and self._outputs[earlier]() is features:
                self._fed_by[call] = earlier
        self._outputs[call] = ref(output)
        self._inputs[call], self._sources[_key(output)] = features, frozenset([call])
        older = {id(kept): kept.numel() for kept in self._inputs.values() if kept is not features}
        if sum(older.values()) > _KEPT_INPUTS:
            self._inputs = {number: kept for number, kept in self._inputs.items() if kept is features}

    def heads_of(self, logits: Tensor) -> tuple[list[nn.Linear], list[Tensor], bool]:
        """The layers, their distinct inputs, and whether the logits have another path too, such as a skip connection.

        No layers are returned if the last operation with weights was not an nn.Linear.
        """
        sources = self._sources.get(_key(logits), frozenset())
        calls, adapters = sorted(call for call in sources if call >= 0), []
        is_apart = bool(sources & {_APART, _STACKED})
        if not is_apart:
            adapters = [call for call in calls if self._is_adapter(call, calls)]
            calls = [call for call in calls if call not in adapters]
        elif _OTHER in sources or not all(call in self._inputs for call in calls):
            return [], [], False
        if not calls or calls[-1] not in self._inputs:
            return [], [], False
        last = self._inputs[calls[-1]]
        others = [call for call in calls if not _same(self._inputs.get(call), last)]
        heads = calls if is_apart else [call for call in calls if call not in others]
        layers = [self._layers[call] for call in (*map(self._fed_by.__getitem__, adapters), *heads)]
        inputs = [last, *(self._inputs[call] for call in others if call in heads)]
        return list(dict.fromkeys(layers)), inputs, heads != calls or _OTHER in sources

    def _is_adapter(self, call: int, calls: list[int]) -> bool:
        """Whether this call is the second half of a low-rank pair that runs beside another layer, as in LoRA."""
        if call not in self._fed_by or self._fed_by[call] in calls:
            return False
        down = self._layers[self._fed_by[call]]
        return any(down.out_features < down.in_features == self._layers[other].in_features for other in calls)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        written = list(_tensors(args[0] if name == "__setitem__" else result))
        if written:
            read = list(_tensors(args[:1] if name in _READ_ONLY_THE_FIRST else (args, kwargs)))
            takes_no_values = name.startswith("new_") or name.endswith("_like")
            each = set() if takes_no_values else set(filter(None, map(self._sources_of, read)))
            sources = frozenset().union(*each)
            if len(each) > 1 and not (name.strip("_") in _ARITHMETIC and written[0].ndim == 2):
                sources |= {_STACKED if name == "stack" else _APART}
            elif _STACKED in sources:
                sources = sources - {_STACKED} | (set() if name in ("mean", "sum") else {_APART})
            # A product with a fixed 0/1 matrix, such as a mask or a map of classes, does not count as a layer.
            is_fixed = name in ("matmul", "__matmul__", "mm") and sum(map(bool, map(self._sources_of, read))) == 1
            is_layer = name in _PRODUCTS and not (is_fixed and ((read[-1] == 0) | (read[-1] == 1)).all())
            is_layer |= not takes_no_values and any(map(_is_matrix, read))
            for tensor in written:
                # Integer and boolean tensors only route values, as a gate does, so they carry no sources.
                carries = tensor.is_floating_point()
                self._sources[_key(tensor)] = frozenset([_OTHER] if is_layer else sources if carries else ())
        return result

    def _sources_of(self, tensor: Tensor) -> frozenset[int]:
        return frozenset([_OTHER]) if _is_matrix(tensor) else self._sources.get(_key(tensor), frozenset())


def _is_matrix(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.ndim > 1 and tensor.numel() > max(tensor.shape)


def _same(first: Tensor | None, second: Tensor) -> bool:
    """Compares addresses first, because a captured step may not read values."""
    if first is None or first.shape != second.shape:
        return False
    return (first.data_ptr(), first.stride()) == (second.data_ptr(), second.stride()) or first.equal(second)


def _key(tensor: Tensor) -> int:
    """A view has its base's key, so writes through it are traced. If an id is reused, its entry is overwritten."""
    return id(tensor if tensor._base is None else tensor._base)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)
