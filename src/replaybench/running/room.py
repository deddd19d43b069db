"""Refusing a batch that this machine's memory cannot hold."""

from weakref import WeakSet

import psutil
import torch
from torch import Tensor, UntypedStorage, nn

from replaybench.data.limits import GIB
from replaybench.errors import ReplayBenchError
from replaybench.selection.isolation import isolated
from replaybench.training.devices import device_of
from replaybench.training.run import Run


def bytes_per_sample(model: nn.Module, pair: Tensor) -> int:
    """What a pass keeps for its gradient. As the difference between two samples and one, it leaves out the weights."""
    return _bytes_kept(model, pair) - _bytes_kept(model, pair[:1].clone())


def refuse_large_batches(run: Run, per_sample: int) -> None:
    """A step needs more than is counted here, so nothing that would fit is refused."""
    spec, parts, sizes = run.spec, run.parts, [len(task.train) for task in run.tasks]
    stream = sum(sizes)
    stored = stream if spec.memory == "unbounded" else min(spec.memory, stream)
    at_hand = {
        "batch": {"cumulative": stream, "buffer": stored}.get(parts.method.schedule, max(sizes)),
        "base_batch": sizes[0],
        "replay_batch": spec.replay_batch if parts.method.source == "generator" else min(stored, stream - sizes[-1]),
    }
    room = _room_on(device_of(spec.device))
    for name, most in at_hand.items():
        needed = min(run.settings[name] or 0, most) * per_sample // (2 if spec.precision == "bf16" else 1)
        if needed > room:
            raise ReplayBenchError(
                f"{name}={run.settings[name]} needs at least {needed / GIB:,.1f} GiB of memory with model "
                f"{spec.model} on these samples, and there are {room / GIB:,.1f} GiB; lower it"
            )


def _bytes_kept(model: nn.Module, x: Tensor) -> int:
    seen: WeakSet[UntypedStorage] = WeakSet()
    sizes = []

    def count_and_drop(tensor: Tensor) -> None:
        if tensor.layout == torch.strided and (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            sizes.append(storage.nbytes())

    with isolated(model), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count_and_drop, lambda _: x):
        model(x)
    return sum(sizes)


def _room_on(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    room, process = psutil.virtual_memory().total + psutil.swap_memory().total, psutil.Process()
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        return min(room, limit - process.memory_info().vms)
    return room
