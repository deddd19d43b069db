"""From a name to a device, and the threads and other settings that make a run repeatable on it."""

import copy
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor, nn

from replaybench.errors import ReplayBenchError, one_line, unknown_name
from replaybench.models.classifiers import ResNet18
from replaybench.selection.isolation import kept_random_state, outside_inference_mode

_GRADIENT_TOLERANCE = 0.02  # Rounding may flip a ReLU, whereas a faulty kernel is off by whole factors.

# Torch's random state and thread count belong to the process, so threads of a Dask worker take turns.
_ONE_THREAD_AT_A_TIME = threading.RLock()  # A function that `judge` calls may start runs of its own.


def device_of(name: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = "cuda" if present["cuda"] else "mps" if present["mps"] and _agrees_with_cpu("mps") else "cpu"
    kind, _, index = check_device_name(name).partition(":")
    if not present[kind] or (index and int(index) >= torch.cuda.device_count()):
        raise ReplayBenchError(f"device {name} is not available on this machine")
    return torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else torch.device(name)


def gpus_for(name: str) -> int:
    """How many CUDA devices runs with this setting are spread over."""
    return torch.cuda.device_count() if name in ("auto", "cuda") else int(name.startswith("cuda:"))


def check_device_name(name: str) -> str:
    if name not in ("auto", "cpu", "cuda", "mps") and not (name.startswith("cuda:") and name[5:].isdecimal()):
        raise unknown_name("device", name, ["auto", "cpu", "cuda", "cuda:0", "mps"])
    return name


@cache
def _agrees_with_cpu(device: str) -> bool:
    """Whether a training pass gives the CPU's gradients there. Some of torch's kernels for MPS silently do not."""
    with kept_random_state(), outside_inference_mode(), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        model, x = ResNet18((3, 16, 16), 4), torch.randn(4, 3, 16, 16)
        try:
            there = copy.deepcopy(model).to(device)
            there.use_fast_layout()
            pairs = zip(_gradients(model, x), _gradients(there, x.to(device)), strict=True)
            if all((found - wanted).norm() <= _GRADIENT_TOLERANCE * wanted.norm() for wanted, found in pairs):
                return True
            fault = "its gradients differ from the CPU's"
        except (RuntimeError, TypeError) as error:
            fault = one_line(error)
    logging.getLogger("replaybench").warning("the CPU is used, since %s failed a check: %s", device, fault)
    return False


def _gradients(model: nn.Module, x: Tensor) -> list[Tensor]:
    loss = nn.functional.cross_entropy(model(x), torch.arange(len(x), device=x.device))
    return [gradient.cpu() for gradient in torch.autograd.grad(loss, list(model.parameters()))]


@contextmanager
def repeatable_process(threads: int) -> Iterator[None]:
    """Sets what makes a run repeatable, and gives the caller's settings and random state back afterwards."""
    with _ONE_THREAD_AT_A_TIME, kept_random_state(), torch.enable_grad():
        cudnn = torch.backends.cudnn
        before = torch.get_num_threads(), cudnn.deterministic, cudnn.benchmark
        torch.set_num_threads(threads)
        cudnn.deterministic, cudnn.benchmark = True, False
        try:
            yield
        finally:
            torch.set_num_threads(before[0])
            cudnn.deterministic, cudnn.benchmark = before[1:]
