"""Muon (Jordan et al., 2024) for the kernels of convolutions, which torch's own Muon does not take."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from replaybench.errors import ReplayBenchError, shown

# Orthogonalising costs as much as six images in our ResNet, so it is done once for the gradients of several steps.
_GATHERED_STEPS = 4
_MOMENTUM = 0.8
_ITERATIONS = 3


class Muon(torch.optim.Optimizer):
    """Moves each kernel by its orthogonalised momentum, once in four steps, and all other weights by plain SGD.

    A gradient has a few strong directions and many weak ones. Orthogonalising gives them all about the same
    strength, so the network learns more from data that it sees once. The size of a kernel's step does not follow its
    gradient's, so use this only where batch norm follows each convolution.

    Args:
        params: The weights. Those with more than two dimensions count as kernels.
        lr: The learning rate of both kinds of step.
        weight_decay: Each of its steps shrinks a kernel by `lr` times this. Other weights do not decay.
    """

    def __init__(self, params: Iterable[Any], lr: float = 0.02, weight_decay: float = 0.1) -> None:
        for name, value in {"lr": lr, "weight_decay": weight_decay}.items():
            if not (isinstance(value, int | float) and value >= 0):
                raise ReplayBenchError(f"{name} must be a number of 0 or more, not {shown(value)}")
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Call after each backward pass, as with any optimiser."""
        loss = None if closure is None else closure()
        self.flops_of_last_step = 0
        with torch.no_grad():
            for group in self.param_groups:
                for weight in (weight for weight in group["params"] if weight.grad is not None):
                    if weight.ndim > 2:
                        self._step_kernel(weight, weight.grad, group["lr"], group["weight_decay"])
                    else:
                        weight.sub_(weight.grad, alpha=group["lr"])
        return loss

    def _step_kernel(self, kernel: Tensor, gradient: Tensor, lr: float, weight_decay: float) -> None:
        if not (state := self.state[kernel]):
            state.update(steps=0, gathered=torch.zeros_like(kernel), velocity=torch.zeros_like(kernel))
        gathered, velocity = state["gathered"].add_(gradient), state["velocity"]
        state["steps"] += 1
        if state["steps"] % _GATHERED_STEPS:
            return
        velocity.mul_(_MOMENTUM).add_(gathered)
        direction = gathered.add(velocity, alpha=_MOMENTUM).flatten(1)  # Nesterov's form of momentum.
        kernel.mul_(1 - lr * weight_decay).sub_(orthogonalised(direction).reshape(kernel.shape), alpha=lr)
        gathered.zero_()
        short, long = sorted(direction.shape)
        self.flops_of_last_step += _ITERATIONS * 2 * short**2 * (2 * long + short)


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with its singular values brought near 1, by Newton and Schulz's iteration with Muon's constants."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix
