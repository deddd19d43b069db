"""The state of a score, a storage rule, a loss or a method, as plain data."""

import copy
import pickle
from collections import Counter, OrderedDict
from collections.abc import Container, Mapping
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from replaybench.errors import ReplayBenchError

_ARRAY, _SCALAR = "replaybench NumPy array", "replaybench NumPy scalar"
_MAPPINGS, _COLLECTIONS = (dict, OrderedDict, Counter), (list, tuple, set)
_OF_ANY_MODULE = frozenset(vars(nn.Module()))
_ATOMS = (type(None), bool, int, float, str, bytes)


class UnsavableState(ReplayBenchError):
    pass


def has_state(part: object) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")


def saved_state(part: Any) -> Any:
    """A copy that torch.load reads with weights_only=True; None for a part without state."""
    return _plain(part.state_dict()) if has_state(part) else None


def load_state(part: Any, state: Any) -> None:
    if state is not None and has_state(part):
        part.load_state_dict(_restored(state))


def bytes_in(state: Any) -> int:
    """The size of all the tensors and arrays within it."""
    if isinstance(state, Mapping | list | tuple):
        return sum(map(bytes_in, state.values() if isinstance(state, Mapping) else state))
    return getattr(state, "nbytes", 0)


def _plain(value: Any) -> Any:
    if type(value) in _ATOMS:
        return value
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return _ARRAY if isinstance(value, np.ndarray) else _SCALAR, torch.from_numpy(np.array(value))
    if type(value) in _MAPPINGS:
        return type(value)({_plain(_python(key)): _plain(part) for key, part in value.items()})
    if type(value) in _COLLECTIONS:
        return type(value)(_plain(_python(part) if type(value) is set else part) for part in value)
    raise UnsavableState(
        f"its state_dict() holds a {type(value).__name__}, which cannot be saved; "
        "use tensors, arrays, numbers and strings in lists, tuples, sets and dicts"
    )


def _python(key: Any) -> Any:
    """A key with Python's numbers in place of NumPy's. Both find the same entry of a dict."""
    return tuple(map(_python, key)) if type(key) is tuple else key.item() if isinstance(key, np.generic) else key


def _restored(value: Any) -> Any:
    if type(value) is tuple and len(value) == 2 and isinstance(value[0], str) and value[0] in (_ARRAY, _SCALAR):
        array = value[1].cpu().numpy().copy()
        return array if value[0] == _ARRAY else array[()]
    if type(value) in _MAPPINGS:
        return type(value)({key: _restored(part) for key, part in value.items()})
    return type(value)(map(_restored, value)) if type(value) in _COLLECTIONS else copy.deepcopy(value)


def unsaved_name(live: Any, restored: Any, activations: Container[tuple[str, str]] = ()) -> str | None:
    """An attribute or variable in which a part differs from a fresh copy that has loaded its state, if there is one.

    `activations` are the attributes of a model's layers that each pass writes afresh, with their classes' names.
    """
    waiting, compared = [("state", live, restored)], {}
    while waiting:
        name, first, second = waiting.pop()
        if first is second or (id(first), id(second)) in compared:
            continue
        compared[id(first), id(second)] = first, second  # Held, so that no later pair gets these ids.
        ours, theirs = _members(first), _members(second)
        if ours is None or theirs is None:
            if not _equal(first, second):
                return name
        elif isinstance(first, dict | list | tuple):
            if ours.keys() != theirs.keys():
                return name
            waiting += [(name, ours[key], theirs[key]) for key in ours]
        else:
            for key in (key for key in ours | theirs if (type(first).__name__, key) not in activations):
                # An attribute that an instance lacks may have a default on its class.
                pair = ours.get(key, getattr(first, key, None)), theirs.get(key, getattr(second, key, None))
                waiting.append((name if key[0] == "<" or key in _OF_ANY_MODULE else key, *pair))
    return None


def _members(value: Any) -> dict[Any, Any] | None:
    """Keys in angle brackets are not names that the user wrote."""
    if isinstance(value, dict | list | tuple):
        return dict(value) if isinstance(value, dict) else dict(enumerate(value))
    if isinstance(value, CellType):
        return {"<cell>": value.cell_contents}
    if isinstance(value, MethodType | staticmethod | classmethod):
        return {"<self>": getattr(value, "__self__", None), "<function>": value.__func__}
    if isinstance(value, Tensor) or not hasattr(value, "__dict__"):
        return None
    members = dict(vars(value))
    if isinstance(value, nn.Module):  # Hooks have other ids in every copy, so only their counts are compared.
        members |= {key: len(part) for key, part in members.items() if key in _OF_ANY_MODULE and "hooks" in key}
    if isinstance(value, FunctionType):
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        members = value.__globals__ | members | cells | {"<defaults>": (value.__defaults__, value.__kwdefaults__)}
    elif not isinstance(value, ModuleType):
        members["<class>"] = value.__bases__ if isinstance(value, type) else type(value)
        members["<arguments>"] = [getattr(value, name, None) for name in ("func", "args", "keywords")]  # A partial's.
    return {key: part for key, part in members.items() if key == "__call__" or not key.startswith(("__", "_abc_"))}


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        # A hook on a weight's gradient has no public trace.
        kinds = {(tensor.shape, len(tensor._backward_hooks or ())) for tensor in (first, second)}
        return len(kinds) == 1 and torch.allclose(first.cpu().double(), second.cpu().double(), 0, 0, True)
    if isinstance(first, np.ndarray | np.number | float):
        return np.array_equal(first, second, equal_nan=np.asarray(first).dtype.kind == "f" and second is not None)
    try:
        return bool(first == second) or pickle.dumps(first) == pickle.dumps(second)
    except (TypeError, ValueError, RuntimeError, AttributeError, pickle.PicklingError):
        return type(first) is type(second)  # There is no way to compare them further.
