"""A CUDA graph's behaviour on the CPU: operations are recorded once, and repeated at the same addresses."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        given = _by_address((arguments, keywords or {}))
        result = operation(*arguments, **(keywords or {}))
        if operation.is_view or torch.Tag.inplace_view in operation.tags or "empty" in operation.__name__:
            return result  # A graph holds kernels, and these have none.
        self.calls.append((operation, *given, _by_address(result)))
        return result


def _by_address(values):
    """Later changes to which memory a tensor points at do not reach a graph."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, values)


def recorded(work):
    with _Recorder() as recorder:
        outcome = work()

    @torch.no_grad()
    def replay():
        for operation, arguments, keywords, result in recorder.calls:
            again = operation(*arguments, **keywords)
            for kept, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)
        return outcome

    return replay
