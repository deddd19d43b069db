"""How a tokenizer lays out a chat. A model without a chat template continues plain text instead."""

from typing import Any

from replaybench.errors import ReplayBenchError

Request = list[dict[str, str]]  # Messages, of which the last is the user's.

IGNORED = -100  # The label of a token that transformers leaves out of the loss.
_MARK = "\ue000"  # A character for private use, which no template holds.


def request_of(text: str) -> Request:
    return [{"role": "user", "content": text}]


def is_chat(tokenizer: Any) -> bool:
    return bool(tokenizer.chat_template)


def prompt_tokens(tokenizer: Any, request: Request) -> list[int]:
    """All that the model reads before its answer."""
    if is_chat(tokenizer):
        return tokens_of(tokenizer, _laid_out(tokenizer, request))
    if len(request) > 1:
        raise ReplayBenchError("the model has no chat template, so it cannot take a request of several messages")
    if text := request[0]["content"]:
        return tokenizer.encode(text)
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if start is None:
        raise ReplayBenchError("the tokenizer has no token that starts or ends a text; give --prompts FILE")
    return [start]


def tokens_of(tokenizer: Any, laid_out: str) -> list[int]:
    """A chat template writes the special tokens itself."""
    return tokenizer.encode(laid_out, add_special_tokens=False)


def around_request(tokenizer: Any) -> tuple[str, str]:
    """What the template puts before and after the user's words."""
    before, mark, after = _laid_out(tokenizer, request_of(_MARK)).partition(_MARK)
    if not mark:
        raise ReplayBenchError("the tokenizer's chat template leaves out the user's message")
    return before, after


def cue_to_answer(tokenizer: Any) -> list[int]:
    """The tokens with which the template passes from a user's message to its answer."""
    return tokens_of(tokenizer, around_request(tokenizer)[1]) if is_chat(tokenizer) else []


def end_of_answer(tokenizer: Any) -> int | None:
    """The special token with which the template closes an answer. It often differs from the one that ends a text."""
    if is_chat(tokenizer):
        chat = [*request_of("Hello"), {"role": "assistant", "content": _MARK}]
        closing = tokens_of(tokenizer, _laid_out(tokenizer, chat).partition(_MARK)[2])
        special = special_tokens(tokenizer)
        return next((token for token in closing if token in special), tokenizer.eos_token_id)
    return tokenizer.eos_token_id


def special_tokens(tokenizer: Any) -> set[int]:
    added = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    return added | set(tokenizer.all_special_ids)


def _laid_out(tokenizer: Any, messages: list[dict[str, str]]) -> str:
    # A model that thinks aloud first would use up its tokens before it answers. Other templates ignore the option.
    return tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=messages[-1]["role"] == "user", enable_thinking=False
    )
