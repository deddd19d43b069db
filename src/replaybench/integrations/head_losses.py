"""Each sample's loss from the outputs of a Hugging Face model, which itself gives only their mean."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

IGNORED = -100
# From logits and labels: each sample's summed loss, and the number of terms in that sum.
Formula = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def _classes(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    losses = functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none", ignore_index=IGNORED)
    return losses.view(len(labels), -1).sum(1), (labels != IGNORED).reshape(len(labels), -1).sum(1)


def _next_tokens(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return _classes(logits, functional.pad(labels[:, 1:], (0, 1), value=IGNORED))


def _elementwise(loss: Callable[..., Tensor]) -> Formula:
    def formula(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        losses = loss(logits, labels.view_as(logits).float(), reduction="none").view(len(labels), -1)
        return losses.sum(1), losses.new_full((len(labels),), losses.shape[1])

    return formula


def formula_of(outputs: Any, labels: Tensor) -> Formula | None:
    """The formula that reproduces the model's loss, if any. The model's class does not say if it shifts labels."""
    logits, loss = (outputs.get(key) if isinstance(outputs, Mapping) else None for key in ("logits", "loss"))
    if not (isinstance(logits, Tensor) and isinstance(loss, Tensor)):
        return None
    formulas: list[Formula] = []
    if labels.numel() == logits.numel():
        formulas += [_elementwise(functional.mse_loss), _elementwise(functional.binary_cross_entropy_with_logits)]
    elif labels.dtype == torch.int64 and labels.numel() == logits.shape[:-1].numel():
        formulas += [_classes, _next_tokens] if logits.ndim == 3 and labels.ndim == 2 else [_classes]
    errors = []
    for formula in formulas:
        sums, terms = formula(logits.float(), labels)
        errors.append((sums.sum() / terms.sum() - loss).abs().nan_to_num(torch.inf).item())
    tolerance = 1e-4 if loss.dtype == torch.float32 and not torch.is_autocast_enabled(loss.device.type) else 1e-2
    return formulas[errors.index(min(errors))] if errors and min(errors) <= tolerance * abs(loss.item()) else None


def last_rows_losses(outputs: Any, labels: Tensor, formula: Formula) -> tuple[Tensor, Tensor] | None:
    """The formula's result for the batch's last `len(labels)` rows, or None if the outputs are not enough."""
    k, parts = len(labels), outputs if isinstance(outputs, Mapping) else {}
    if formula is _next_tokens and "log_probs" in parts and "label_mask" in parts:  # TRL's head makes no logits.
        mask = parts["label_mask"][-k:]
        return -(parts["log_probs"][-k:] * mask).sum(1), mask.sum(1)
    logits = parts.get("logits")
    if not isinstance(logits, Tensor) or (logits.ndim == 3 and logits.shape[1] != labels.shape[-1]):
        return None
    if formula in (_classes, _next_tokens) and (kept := _kept_for_backward(parts.get("loss"), logits)):
        log_probabilities, targets = (part.unflatten(0, (len(logits), -1))[-k:] for part in kept)
        counts = targets != IGNORED
        losses = -log_probabilities.gather(2, targets.clamp(min=0)[..., None])[..., 0].float()
        return losses.where(counts, 0).sum(1), counts.sum(1)
    return formula(logits[-k:].float(), labels.to(logits.device))


def _kept_for_backward(loss: Any, logits: Tensor) -> tuple[Tensor, Tensor] | None:
    """The log-probabilities and targets that autograd saved for the loss. Reusing them saves a second softmax."""
    node = getattr(loss, "grad_fn", None)
    if node is not None and node.name() == "DivBackward0":  # The loss was divided by a count of tokens.
        node = node.next_functions[0][0]
    if node is None or node.name() != "NllLossBackward0":
        return None
    log_probabilities, targets = node._saved_self, node._saved_target
    rows = logits.shape[:-1].numel()
    is_every_position = len(targets) == rows or (logits.ndim == 3 and len(targets) == rows - len(logits))
    return (log_probabilities, targets) if is_every_position else None
