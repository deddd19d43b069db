"""Running a model without leaving a trace on it."""

import copy
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from replaybench.errors import ReplayBenchError

Norm = Literal["running", "batch", "update"]
Mode = Literal[Norm, "as-is"]


class PartlyFixed(nn.Module):
    """A model with weights that never change, which its copies can therefore share."""

    def fixed_weights(self) -> list[torch.Tensor]:
        raise NotImplementedError


def norm_layers(model: nn.Module) -> list[_NormBase]:
    return [module for module in model.modules() if isinstance(module, _NormBase)]


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, Mapping | list | tuple):
        return [
            tensor for each in (value.values() if isinstance(value, Mapping) else value) for tensor in tensors_in(each)
        ]
    return [value] if isinstance(value, torch.Tensor) else []


def computed_tensors(model: nn.Module) -> Iterator[tuple[nn.Module, str, torch.Tensor]]:
    """The tensors that a pass left on the model's layers, such as activations. deepcopy refuses to copy these."""
    for module in model.modules():
        for name, value in vars(module).items():
            yield from ((module, name, tensor) for tensor in tensors_in(value) if tensor.grad_fn)


def evaluation_copy(model: nn.Module) -> nn.Module:
    """A copy of the model in evaluation mode, to use as a teacher."""
    computed = {id(tensor): tensor.detach().clone() for _, _, tensor in computed_tensors(model)}
    # New parameters around the same values, so that moving the copy to another device leaves the model in place.
    fixed = [
        weight for module in model.modules() if isinstance(module, PartlyFixed) for weight in module.fixed_weights()
    ]
    shared = {id(weight): nn.Parameter(weight.data, requires_grad=False) for weight in fixed}
    twin = copy.deepcopy(model, computed | shared)
    twin.eval()  # Not chained, since an override of train() may return nothing.
    return twin


@contextmanager
def isolated(model: nn.Module, mode: Mode = "running") -> Iterator[None]:
    """Afterwards train/eval flags, buffers and the global random state are as before; `update` keeps the statistics.

    `as-is` leaves the flags alone, as for a training pass; the other modes turn dropout off.
    """
    modules = list(model.modules())
    if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
        raise ReplayBenchError("a TorchScript module cannot be run without side effects; pass the Python model")
    flags = [module.training for module in modules]
    copies_statistics = mode in ("batch", "as-is")
    # Swapping in copies, unlike restoring values in place, cannot upset a backward pass that is still to come.
    originals = [
        (module, module._buffers)
        for module in modules
        if module._buffers and (copies_statistics or not isinstance(module, _NormBase))
    ]
    caches_casts = torch.is_autocast_cache_enabled()
    try:
        # Autocast caches its casts of the weights, and would reuse our detached or stepped ones in the caller's next
        # pass.
        torch.set_autocast_cache_enabled(False)
        for module, buffers in originals:
            module._buffers = {name: value if value is None else value.clone() for name, value in buffers.items()}
        if mode != "as-is":
            for module, flag in zip(modules, flags, strict=True):
                # A norm layer that is in evaluation mode while its model trains was frozen on purpose.
                measures = mode != "running" and isinstance(module, _NormBase) and (flag or not flags[0])
                # Setting an attribute through nn.Module would cost as much as a small forward pass.
                module.__dict__["training"] = measures or _only_allows_gradients(module)
        with kept_random_state():
            yield
    finally:
        torch.set_autocast_cache_enabled(caches_casts)
        for module, buffers in originals:
            module._buffers = buffers
        for module, flag in zip(modules, flags, strict=True):
            module.__dict__["training"] = flag


def _only_allows_gradients(module: nn.Module) -> bool:
    """Whether training mode changes nothing here but to allow gradients, as in cuDNN's RNNs without dropout."""
    return isinstance(module, nn.RNNBase) and not module.dropout


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Inference mode allows no gradients, and tensors made in it cannot be written to afterwards."""
    with_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
        yield


@contextmanager
def kept_random_state() -> Iterator[None]:
    on_cpu, of_numpy, of_python = torch.get_rng_state(), np.random.get_state(), random.getstate()
    # A step that is being captured draws no random numbers, and CUDA forbids touching its generators meanwhile.
    has_cuda = torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()
    on_cuda = torch.cuda.get_rng_state_all() if has_cuda else None
    on_mps = torch.mps.get_rng_state() if _HAS_MPS else None
    try:
        yield
    finally:
        torch.set_rng_state(on_cpu)
        np.random.set_state(of_numpy)
        random.setstate(of_python)
        if on_cuda is not None:
            torch.cuda.set_rng_state_all(on_cuda)
        if on_mps is not None:
            torch.mps.set_rng_state(on_mps)


def seed_global_generators(rng: np.random.Generator) -> None:
    """For dropout, weight initialisation and whatever a user's code draws on."""
    seed = int(rng.integers(2**32))
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    elif _HAS_MPS:
        torch.mps.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


_HAS_MPS = torch.backends.mps.is_available()
