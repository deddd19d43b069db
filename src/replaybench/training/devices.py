"""From a name to a device."""

import torch

from replaybench.errors import ReplayBenchError, unknown_name


def device_of(name: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, there in present.items() if there)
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
