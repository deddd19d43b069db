"""How far a tuned model has moved from its base. docs/drift.md gives the definitions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from replaybench.errors import Diverged, ReplayBenchError
from replaybench.pretrained import chats, successors
from replaybench.pretrained.chats import Request
from replaybench.pretrained.sampling import Advance, Answer, answer_requests, stop_tokens
from replaybench.selection.isolation import isolated

# An answer has changed in kind if the base finds this many of its tokens in a row this many times less likely than
# its own first choices. A near tie that falls the other way rewords the rest of an answer, but costs almost nothing.
STRETCH = 8
TIMES_LESS_LIKELY = 1000


@dataclass(frozen=True)
class Change:
    request: Request
    base: Answer
    tuned: Answer
    kl: float  # From the base to the tuned model, in nats per token of the base's answer.
    surprise: float  # The log of how many times less likely the base finds the tuned answer's oddest stretch.

    @property
    def is_in_kind(self) -> bool:
        return is_change_in_kind(self.surprise)


def refuse_other_tokens(base_tokenizer: Any, tuned_tokenizer: Any) -> None:
    """Probabilities can be compared only if each number means the same token to both. Added tokens do no harm."""
    tuned_numbers = tuned_tokenizer.get_vocab()
    moved = [(number, word) for word, number in base_tokenizer.get_vocab().items() if tuned_numbers.get(word) != number]
    if moved:
        number, word = min(moved)
        raise ReplayBenchError(
            f"the tokenizers differ: the base's token {number} is {word!r}, which the tuned model "
            f"{f'numbers {tuned_numbers[word]}' if word in tuned_numbers else 'lacks'}; "
            "compare a model with the one that it was tuned from"
        )
    ends = [chats.end_of_answer(tokenizer) for tokenizer in (base_tokenizer, tuned_tokenizer)]
    if chats.is_chat(base_tokenizer) and ends[0] != ends[1]:
        base_end, tuned_end = ("nothing" if end is None else tuned_tokenizer.decode([end]) for end in ends)
        raise ReplayBenchError(
            f"the chat templates differ: the base's ends an answer with {base_end} and the tuned model's with "
            f"{tuned_end}, so their probabilities cannot be compared; give both the same template"
        )


def measure_drift(
    base: Any,
    base_tokenizer: Any,
    tuned: Any,
    tuned_tokenizer: Any,
    requests: Sequence[Request],
    max_tokens: int,
    advance: Advance,
) -> list[Change]:
    """Each model reads the requests in its own template. The tokenizers must pass `refuse_other_tokens`."""
    count = len(requests)
    base_answers = answer_requests(
        base, base_tokenizer, requests, max_tokens, None, lambda done, _: advance(done / 3, count)
    )
    tuned_answers = answer_requests(
        tuned, tuned_tokenizer, requests, max_tokens, None, lambda done, _: advance((count + done) / 3, count)
    )
    changes: list[Change] = []
    with isolated(base), isolated(tuned), torch.no_grad():
        for request, old, new in zip(requests, base_answers, tuned_answers, strict=True):
            advance((2 * count + len(changes)) / 3, count)
            expected = _log_probabilities(base, base_tokenizer, old.prompt, old.tokens)
            found = _log_probabilities(tuned, tuned_tokenizer, new.prompt, old.tokens)
            changes.append(Change(request, old, new, _kl(expected, found), surprise_at(base, base_tokenizer, old, new)))
    return changes


def drift_from_records(model: Any, records: Sequence[successors.Record]) -> tuple[float, int]:
    """The mean KL, and how many answers changed in kind, when only a record of the base's answers is left.

    The model then writes nothing. At each place of the base's answer it names its first choice, and the record says
    how much less likely the base found that.
    """
    kls, changed = [], 0
    for part in successors.in_parts(records, [len(record["tokens"]) for record in records]):
        batch = {key: value.to(model.device) for key, value in successors.batch_of(part).items()}
        with isolated(model), torch.no_grad():
            logits = successors.logits_at_places(model, batch)
        listed = batch["log_probabilities"][:, :-1]
        is_choice = batch["successors"] == logits.argmax(1, keepdim=True)
        # A token that the record does not list was at most as likely as the last one that it does.
        shortfalls = listed[:, 0] - torch.where(is_choice, listed, listed[:, -1:]).amax(1)
        lengths = [len(record["places"]) for record in part]
        kls += [each.mean().item() for each in successors.divergences(logits, batch).split(lengths)]
        changed += sum(is_change_in_kind(_worst_stretch(each.tolist())) for each in shortfalls.split(lengths))
    kl = sum(kls) / len(kls)
    return (max(0.0, kl), changed) if math.isfinite(kl) else (kl, len(records))


def is_change_in_kind(surprise: float) -> bool:
    return surprise >= math.log(TIMES_LESS_LIKELY)


def _worst_stretch(costs: list[float]) -> float:
    return max(sum(costs[start : start + STRETCH]) for start in range(len(costs)))


def _log_probabilities(model: Any, tokenizer: Any, prompt: list[int], answer: list[int]) -> Tensor:
    """A row for each of the answer's tokens. Models often have spare outputs, which stand for no token."""
    tokens = torch.tensor([prompt + answer[:-1]], device=model.device)
    logits = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
    rows = logits[0, -len(answer) :, : len(tokenizer)].float().log_softmax(-1)
    if rows.isnan().any():
        raise Diverged(f"{model.name_or_path}: its outputs are not numbers; its training may have diverged")
    return rows


def _kl(expected: Tensor, found: Tensor) -> float:
    if found.shape[1] < expected.shape[1]:
        raise ReplayBenchError(
            f"the tuned model predicts {found.shape[1]:,} tokens, and the base {expected.shape[1]:,}"
        )
    terms = expected.exp() * (expected - found[:, : expected.shape[1]])
    return max(0.0, terms.masked_fill(expected.isinf(), 0).sum(-1).mean().item())


def surprise_at(base: Any, tokenizer: Any, bases_answer: Answer, answer: Answer) -> float:
    if answer.tokens == bases_answer.tokens:
        return 0.0
    prompt, stops = bases_answer.prompt, stop_tokens(base, tokenizer)
    known = min(len(tokenizer), base.config.get_text_config().vocab_size)
    words = answer.tokens[:-1] if answer.has_ended else answer.tokens
    if any(token >= known for token in words):
        return math.inf
    rows = _log_probabilities(base, tokenizer, prompt, answer.tokens)
    shortfalls = rows.max(-1, keepdim=True).values - rows
    costs = shortfalls[range(len(words)), words].tolist()
    if answer.has_ended:  # Which token ends an answer makes no difference to its reader.
        costs.append(min((shortfalls[-1, stop].item() for stop in stops if stop < known), default=math.inf))
    return _worst_stretch(costs)
