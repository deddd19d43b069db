"""What a language model expected along some texts, recorded so that its later self can be compared with it.

A record holds each token's likeliest successors, and all other tokens as one outcome. That takes a few hundred bytes
for a token, where the alternative is a second copy of the model.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from replaybench.errors import Diverged
from replaybench.selection.isolation import isolated

_TOKENS_AT_ONCE = 1024
_IMPOSSIBLE = -1e4  # Stands for minus infinity, which would make the divergence NaN.


class Passage(NamedTuple):
    tokens: list[int]
    weights: list[float]  # How much each token counts. The first is never predicted, so its weight is ignored.


class Record(TypedDict):
    tokens: Tensor
    places: Tensor  # The positions whose next token counts. The fields below have a row for each.
    weights: Tensor  # They add up to 1.
    successors: Tensor  # The likeliest comes first.
    log_probabilities: Tensor  # Of each successor, and lastly of all other tokens together.


def answer_weights(length: int) -> list[float]:
    """The t-th token counts 1/t, because an answer's first tokens decide what kind of answer follows."""
    return [1 / place for place in range(1, length + 1)]


def recorded(model: Any, passages: Sequence[Passage], successors: int) -> list[Record]:
    records: list[Record] = []
    for part in in_parts(passages, [len(passage.tokens) for passage in passages]):
        tokens = [torch.tensor(passage.tokens) for passage in part]
        weights = [torch.tensor(passage.weights[1:]) for passage in part]
        places = [each.nonzero().flatten() for each in weights]
        batch = inputs_of(tokens, places)
        with isolated(model), torch.no_grad():
            outputs = logits_at_places(model, {key: value.to(model.device) for key, value in batch.items()})
        for row, logits in enumerate(outputs.split([len(each) for each in places])):
            if logits.isnan().any():
                raise Diverged("the model's outputs are not numbers, even before training")
            likeliest = logits.topk(min(successors, logits.shape[1] - 1)).indices
            record = Record(
                tokens=tokens[row].int(),
                places=places[row].int(),
                weights=weights[row][places[row]] / weights[row].sum(),
                successors=likeliest.int().cpu(),
                log_probabilities=_grouped(logits, likeliest).cpu(),
            )
            records.append(record)
    return records


def in_parts(items: Sequence[Any], lengths: Sequence[int]) -> Iterator[Sequence[Any]]:
    """Few enough texts at a time that their logits fit in memory."""
    size = max(1, _TOKENS_AT_ONCE // max(lengths, default=1))
    return (items[start : start + size] for start in range(0, len(items), size))


def batch_of(records: Sequence[Record]) -> dict[str, Tensor]:
    return {
        **inputs_of([record["tokens"] for record in records], [record["places"] for record in records]),
        "weights": torch.cat([record["weights"] for record in records]),
        "successors": torch.cat([record["successors"] for record in records]).long(),
        "log_probabilities": torch.cat([record["log_probabilities"] for record in records]),
    }


def logits_at_places(model: Any, batch: dict[str, Tensor]) -> Tensor:
    """Where the model can, it computes logits only at positions that count, since a request may be long."""
    inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"], "use_cache": False}
    columns = batch["places"]
    if _takes_positions_to_keep(model):
        inputs["logits_to_keep"], columns = columns.unique(return_inverse=True)
    return model(**inputs).logits[batch["rows"], columns].float().clamp(min=_IMPOSSIBLE)


def divergences(logits: Tensor, batch: dict[str, Tensor]) -> Tensor:
    """The KL divergence from the recorded probabilities to those of `logits`, at each place."""
    before, now = batch["log_probabilities"], _grouped(logits, batch["successors"])
    return (before.exp() * (before - now)).sum(1)


def mean_divergence(model: Any, batch: dict[str, Tensor]) -> Tensor:
    """The loss of self-replay: each text's weighted divergence, averaged over the texts."""
    return (batch["weights"] * divergences(logits_at_places(model, batch), batch)).sum() / len(batch["input_ids"])


def inputs_of(tokens: list[Tensor], places: list[Tensor]) -> dict[str, Tensor]:
    """Padding goes on the right, where no earlier token can see it, so any token serves."""
    return {
        "input_ids": pad_sequence(tokens, batch_first=True).long(),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in tokens], batch_first=True).long(),
        "rows": torch.cat([torch.full_like(each, row) for row, each in enumerate(places)]).long(),
        "places": torch.cat(places).long(),
    }


def _takes_positions_to_keep(model: Any) -> bool:
    if isinstance(model, torch.nn.DataParallel):
        return False  # It would divide the positions among the GPUs, as if they were samples.
    inner = next(module for module in model.modules() if hasattr(type(module), "can_generate"))  # Inside any wrappers.
    parameter = inspect.signature(type(inner).forward).parameters.get("logits_to_keep")
    return parameter is not None and "Tensor" in str(parameter.annotation)


def _grouped(logits: Tensor, successors: Tensor) -> Tensor:
    others = logits.scatter(1, successors, _IMPOSSIBLE).logsumexp(1, keepdim=True)
    return torch.cat([logits.gather(1, successors), others], 1).log_softmax(1)
