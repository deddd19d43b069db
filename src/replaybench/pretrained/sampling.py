"""A language model writes requests, and answers them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from replaybench.errors import ReplayBenchError
from replaybench.pretrained import chats
from replaybench.pretrained.chats import Request
from replaybench.selection.isolation import isolated

Advance = Callable[[float, float], None]  # Is told how many are done, and of how many.

BATCH = 32
_TOKENS_AT_ONCE = 8192  # Bounds the memory that a batch's cache of keys and values takes.
_LIKELIEST_TOKENS = 50
_REQUEST_TOKENS = 64
_OPENING_TOKENS = 12
_TRIES_PER_REQUEST = 8
# Left to itself, a chat model begins most requests with the same two words.
_FIRST_WORDS = (
    *("What", "How", "Why", "Who", "When", "Where", "Which", "Is", "Can you", "Should I", "I", "I'm", "My", "Please"),
    *("Write a", "Write a Python", "Explain", "Describe", "List", "Give me", "Tell me", "Suggest", "Compare", "Create"),
    *("Solve", "Calculate", "If", "Translate", "Rewrite", "Summarize", "Imagine", "Help me"),
)


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    tokens: list[int]  # With the token that ended it, if one did.
    text: str
    has_ended: bool


def write_requests(
    model: Any, tokenizer: Any, count: int, random: np.random.Generator, advance: Advance
) -> list[Request]:
    """Whole and distinct requests. For a model without a chat template, these are the openings of texts."""
    texts: dict[str, None] = {}
    tries = 0
    while len(texts) < count:
        advance(len(texts), count)
        if tries >= _TRIES_PER_REQUEST * (len(texts) + BATCH):
            raise ReplayBenchError(
                f"the model wrote only {len(texts):,} whole and distinct requests in {tries:,} tries; "
                "give your own with --prompts FILE"
            )
        if chats.is_chat(tokenizer):
            written = [text for text, is_whole in user_turns(model, tokenizer, random).items() if is_whole]
        else:
            written = openings(model, tokenizer, random)
        texts |= dict.fromkeys(written)
        tries += BATCH
    return [chats.request_of(text) for text in islice(texts, count)]


def answer_requests(
    model: Any,
    tokenizer: Any,
    requests: Sequence[Request],
    max_tokens: int,
    random: np.random.Generator | None,
    advance: Advance = lambda done, total: None,
) -> list[Answer]:
    """Without `random`, the model takes its likeliest token at each step."""
    prompts = [chats.prompt_tokens(tokenizer, request) for request in requests]
    check_room(model, tokenizer, prompts, max_tokens)  # Of them all, before the minutes that writing takes.
    stops, answers = stop_tokens(model, tokenizer), dict[int, Answer]()
    waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))  # For less padding.
    while waiting:
        advance(len(answers), len(prompts))
        size = min(BATCH, max(1, _TOKENS_AT_ONCE // (len(prompts[waiting[0]]) + max_tokens)))
        batch, waiting = waiting[:size], waiting[size:]
        written = _continue(model, tokenizer, [prompts[index] for index in batch], max_tokens, stops, random)
        answers.update(zip(batch, written, strict=True))
    return [answers[index] for index in range(len(prompts))]


def check_room(model: Any, tokenizer: Any, prompts: Sequence[list[int]], max_tokens: int) -> None:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    longest = max(prompts, key=len, default=[])
    if longest and 0 < positions < len(longest) + max_tokens:
        raise ReplayBenchError(
            f"the model takes only {positions:,} tokens in all, which is too few for a prompt of {len(longest):,} "
            f"and up to {max_tokens:,} after it; the prompt ends in {tokenizer.decode(longest)[-60:]!r}"
        )


def stop_tokens(model: Any, tokenizer: Any) -> set[int]:
    declared = model.generation_config.eos_token_id
    tokens = [*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id]
    return {token for token in [*tokens, chats.end_of_answer(tokenizer)] if token is not None}


def user_turns(model: Any, tokenizer: Any, random: np.random.Generator) -> dict[str, bool]:
    """The model continues the user's side of a chat, a batch of times. Gives each text, and whether it is whole."""
    before, after = chats.around_request(tokenizer)
    first_words = random.choice(_FIRST_WORDS, BATCH, replace=False).tolist()
    prompts = [chats.tokens_of(tokenizer, before + words) for words in first_words]
    turns = _continue(model, tokenizer, prompts, _REQUEST_TOKENS, chats.special_tokens(tokenizer), random)
    # Some templates close a turn with plain words, such as [/INST].
    closing = after.strip().partition("\n")[0]
    texts = {}
    for words, turn in zip(first_words, turns, strict=True):
        text, closed, _ = turn.text.partition(closing) if closing else (turn.text, "", "")
        if text.strip():
            texts[words + text.rstrip()] = bool(closed or turn.has_ended)
    return texts


def openings(model: Any, tokenizer: Any, random: np.random.Generator) -> list[str]:
    """The first words of a batch of free texts."""
    prompts = [chats.prompt_tokens(tokenizer, chats.request_of(""))] * BATCH
    texts = _continue(model, tokenizer, prompts, _OPENING_TOKENS, stop_tokens(model, tokenizer), random)
    return [opening.text for opening in texts if opening.text.strip() and not opening.has_ended]


def _continue(
    model: Any,
    tokenizer: Any,
    prompts: list[list[int]],
    max_tokens: int,
    stops: set[int],
    random: np.random.Generator | None,
) -> list[Answer]:
    from transformers import GenerationConfig

    check_room(model, tokenizer, prompts, max_tokens)
    sampling = {} if random is None else {"do_sample": True, "top_k": _LIKELIEST_TOKENS}
    settings = GenerationConfig(max_new_tokens=max_tokens, eos_token_id=sorted(stops) or None, **sampling)
    # The mask hides the padding, so any token serves. The tokenizer's own may be one that the model lacks.
    settings.pad_token_id, settings.use_cache = 0, True
    width = max(map(len, prompts))
    tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    with isolated(model), _generating_by(model, settings), _casting_weights_once():
        if random is not None:
            torch.manual_seed(int(random.integers(1 << 63)))
        rows = model.generate(input_ids=tokens, attention_mask=mask)[:, width:].tolist()
    return [_answer(tokenizer, prompt, row, stops) for prompt, row in zip(prompts, rows, strict=True)]


@contextmanager
def _generating_by(model: Any, settings: Any) -> Iterator[None]:
    """generate() fills whatever its arguments leave unset from the checkpoint, such as a penalty on repetition."""
    holder = model.get_base_model() if hasattr(model, "get_base_model") else model
    checkpoints_settings, holder.generation_config = holder.generation_config, settings
    try:
        yield
    finally:
        holder.generation_config = checkpoints_settings


@contextmanager
def _casting_weights_once() -> Iterator[None]:
    """`isolated` turns autocast's cache off, and mixed precision would then convert every weight for every token."""
    torch.set_autocast_cache_enabled(True)
    try:
        yield
    finally:
        torch.clear_autocast_cache()


def _answer(tokenizer: Any, prompt: list[int], row: list[int], stops: set[int]) -> Answer:
    end = next((place for place, token in enumerate(row) if token in stops), len(row))
    # Decoded alone, an answer would lose its first space under some tokenizers.
    before, whole = (
        tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        for tokens in (prompt, prompt + row[:end])
    )
    return Answer(prompt, row[: end + 1], whole[len(before) :], end < len(row))
