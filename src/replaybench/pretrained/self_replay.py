"""A language model writes the samples that it will replay, and a few more on which its drift is measured."""

import copy
import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from replaybench.data.cache import cache_folder
from replaybench.errors import ReplayBenchError
from replaybench.pretrained import chats
from replaybench.pretrained.chats import Request
from replaybench.pretrained.sampling import BATCH, Answer, answer_requests, check_room, openings, user_turns
from replaybench.pretrained.successors import Passage, Record, answer_weights, recorded
from replaybench.randomness import Streams
from replaybench.tensor_files import cached

SUCCESSORS = 32
HELD_OUT_SUCCESSORS = 256  # Telling an odd choice from a merely rare one takes more of them.
_ANSWER_TOKENS = 32
_TEXT_TOKENS = 64
_FEWEST_REQUESTS = 10
_RECIPE = 1  # Raise this when the same model would get other samples, so that cached ones are not used.


def checked_requests(requests: Sequence[Request]) -> Sequence[Request]:
    if len(requests) < _FEWEST_REQUESTS:
        raise ReplayBenchError(
            f"replay_prompts needs at least {_FEWEST_REQUESTS} distinct requests, not {len(requests)}, "
            "since a fifth are held out to measure drift; a few hundred are better"
        )
    return requests


class Writer:
    """Samples come in numbered batches, each cached by itself, so a longer run adds to those of a shorter one."""

    def __init__(self, model: Any, tokenizer: Any, requests: Sequence[Request] | None) -> None:
        self._model, self._tokenizer, self._streams = model, tokenizer, Streams(0)
        shuffled = (
            [] if requests is None else [requests[i] for i in self._streams.at("order").permutation(len(requests))]
        )
        held_out = min(BATCH, len(shuffled) // 5)
        self._held_out_requests, self._requests = shuffled[:held_out], shuffled[held_out:]
        check_room(model, tokenizer, [chats.prompt_tokens(tokenizer, request) for request in shuffled], _ANSWER_TOKENS)
        recipe = [_RECIPE, _ANSWER_TOKENS, tokenizer.chat_template, sorted(tokenizer.get_vocab().items()), shuffled]
        digest = hashlib.sha256(json.dumps(recipe).encode() + _fingerprint(model))
        self._folder = cache_folder() / "self-replay" / digest.hexdigest()[:24]

    def held_out(self) -> list[Record]:
        """The model's likeliest answers to requests that are never replayed."""
        return self._cached("held-out", self._write_held_out)

    def batch(self, number: int) -> list[Record]:
        records = self._cached(f"batch-{number}", lambda: self._write_batch(number))
        held_out = {_prompt_of(record) for record in self.held_out()}
        return [record for record in records if _prompt_of(record) not in held_out]

    def _write_held_out(self) -> list[Record]:
        requests = self._held_out_requests
        if not requests and self._chats:
            requests = [chats.request_of(text) for text in self._first_turns]
        elif not requests:
            texts = openings(self._model, self._plain_tokenizer, self._streams.at("openings"))
            requests = [chats.request_of(text) for text in dict.fromkeys(texts)]
        if not requests:
            raise ReplayBenchError(
                "the model ends every text at once, so it has nothing to replay; give replay_prompts"
            )
        return recorded(self._model, self._answered(requests, None), HELD_OUT_SUCCESSORS)

    def _write_batch(self, number: int) -> list[Record]:
        random = self._streams.at("batch", number)
        if self._requests:
            rows = range(number * BATCH, (number + 1) * BATCH)
            passages = self._answered([self._requests[row % len(self._requests)] for row in rows], random)
        elif self._chats:
            texts = user_turns(self._model, self._tokenizer, random)
            passages = self._answered([chats.request_of(text) for text in texts], random)
        else:
            blanks = [chats.request_of("")] * BATCH
            written = answer_requests(self._model, self._plain_tokenizer, blanks, _TEXT_TOKENS, random)
            # Free text has no answer whose beginning matters most, so its tokens count alike.
            passages = [_passage(text, [1.0] * len(text.tokens)) for text in written]
        return recorded(self._model, passages, SUCCESSORS)

    def _answered(self, requests: Sequence[Request], random: np.random.Generator | None) -> list[Passage]:
        tokenizer = self._tokenizer if self._chats else self._plain_tokenizer
        answers = answer_requests(self._model, tokenizer, requests, _ANSWER_TOKENS, random)
        return [_passage(answer, answer_weights(len(answer.tokens))) for answer in answers]

    @cached_property
    def _first_turns(self) -> dict[str, bool]:
        return self._cached("turns", lambda: user_turns(self._model, self._tokenizer, self._streams.at("turns")))

    @cached_property
    def _chats(self) -> bool:
        """A base model is often given a template just before it is tuned. Its garbled chats are not worth keeping."""
        if not chats.is_chat(self._tokenizer):
            return False
        if sum(self._first_turns.values()) >= BATCH // 8:
            return True
        logging.getLogger("replaybench").warning(
            "The model does not follow its chat template, so it replays plain text."
        )
        return False

    @cached_property
    def _plain_tokenizer(self) -> Any:
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.chat_template = None
        return tokenizer

    def _cached(self, name: str, make: Callable[[], Any]) -> Any:
        return cached(self._folder / f"{name}.pt", make)


def _passage(answer: Answer, weights: list[float]) -> Passage:
    return Passage(answer.prompt + answer.tokens, [0.0] * len(answer.prompt) + weights)


def _prompt_of(record: Record) -> tuple[int, ...]:
    return tuple(record["tokens"][: int(record["places"][0]) + 1].tolist())


def _fingerprint(model: Any) -> bytes:
    """Of the weights, and of one output, which also shows the configuration and the precision."""
    weights = dict(model.named_parameters())
    # A new LoRA adapter has random weights, but changes nothing until its B matrices leave zero.
    if not any(weight.any() for name, weight in weights.items() if ".lora_B." in name or ".lora_embedding_" in name):
        weights = {name: weight for name, weight in weights.items() if ".lora_" not in name}
    (probe,) = recorded(model, [Passage([0, 1, 2, 3], [1.0] * 4)], SUCCESSORS)
    digest = hashlib.sha256()
    for tensor in (*weights.values(), probe["log_probabilities"]):
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.digest()
