"""The rows and the trainer that `trainer_for` makes of a user's files."""

import json
from pathlib import Path

import numpy as np
import pytest
from experiments.commands import here  # noqa: F401
from hypothesis import given
from hypothesis import strategies as st
from pretrained.chatting import TEMPLATE, chat_model, new_tokenizer

from replaybench import ReplayBenchError
from replaybench.deploy import sequences, trainer_for

pytestmark = pytest.mark.usefixtures("here")
FORGETFUL = TEMPLATE.replace("m.content", "m.content if m.role == 'user' or loop.last else '-'")
ENDLESS = TEMPLATE.replace("<end>", "")


def model_with(template):
    for part in chat_model(), new_tokenizer(template):
        part.save_pretrained(folder := Path("model").absolute())
    return f"hf:{folder}"


def write(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def shown(trainer, rows):
    """Each row's text, with the learned tokens in capitals."""
    decode = trainer.processing_class.decode
    pairs = (zip(row["input_ids"], row["labels"], strict=True) for row in rows)
    return [
        "".join(decode(token).upper() if label == token else decode(token) for token, label in row) for row in pairs
    ]


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]}


@pytest.mark.parametrize(
    ("template", "record", "rows"),
    [
        (TEMPLATE, chat(*"abcde"), ["<user>a<end><assistant>B<END><user>c<end><assistant>D<END>"]),
        (TEMPLATE, {"instruction": "a", "output": "b"}, ["<user>a<end><assistant>B<END>"]),
        (TEMPLATE, {"prompt": "a", "completion": "b"}, ["<user>a<end><assistant>B<END>"]),
        (TEMPLATE, {"prompt": "<user>a<end><assistant>", "completion": "b"}, ["<user>a<end><assistant>B<END>"]),
        (
            FORGETFUL,
            chat(*"abcd"),
            ["<user>a<end><assistant>B<END>", "<user>a<end><assistant>-<end><user>c<end><assistant>D<END>"],
        ),
        (ENDLESS, chat(*"ab"), ["<user>a<assistant>B<|ENDOFTEXT|>"]),
        (None, {"prompt": "a", "completion": "b"}, ["aB<|ENDOFTEXT|>"]),
        (None, chat(*"ab"), ["a\nB<|ENDOFTEXT|>"]),
    ],
    ids=range(8),
)
def test_answers_and_their_ends_are_learned_and_prompts_are_not(monkeypatch, template, record, rows):
    monkeypatch.setattr("replaybench.deploy.sequences.tokenizer_of", lambda _: new_tokenizer(template))
    Path("data").mkdir()
    write("data/train.jsonl", [record])
    write("data/val.jsonl", [chat("x", "y")])
    write("data/test.jsonl", [chat("x", "z")])
    trainer = trainer_for(model_with(TEMPLATE), "data")
    assert shown(trainer, trainer.train_dataset) == rows and len(trainer.eval_dataset["new"]) == 1


@given(st.lists(st.booleans(), min_size=1, max_size=40), st.integers(2, 12), st.booleans())
def test_a_long_sequence_is_divided_and_loses_no_label(is_learned, length, is_chat):
    tokens = np.arange(len(is_learned))
    labels = np.where(is_learned, tokens, sequences.IGNORED)
    pieces = list(sequences._pieces(tokens, labels, length, context=is_chat * (length // 2)))
    assert [label for piece in pieces for label in piece["labels"][1:] if label >= 0] == [
        label for label in labels[1:] if label >= 0
    ]
    for piece in pieces:
        assert len(piece["input_ids"]) <= length and (piece["labels"] == piece["input_ids"]).any()
    if is_chat and len(tokens) <= length:
        assert [len(piece["input_ids"]) for piece in pieces] in ([], [len(tokens)])


def test_only_a_little_is_held_out_and_nothing_else_is_lost(monkeypatch):
    monkeypatch.setattr("replaybench.pretrained.corpus_parts._ENOUGH_TO_VALIDATE", 30)
    Path("books").mkdir()
    for name in "ab":
        Path("books", f"{name}.txt").write_text(name * 600)
    new = write("new.jsonl", [chat(f"{number:03}", "yz") for number in range(100)])
    trainer = trainer_for(model_with(TEMPLATE), ["books", new], max_tokens=20)
    learned, held_out = (shown(trainer, rows) for rows in (trainer.train_dataset, trainer.eval_dataset["new"]))
    assert len(held_out) == 5 and len({*learned, *held_out}) == len(learned) + 5 == 100
    old = "".join(shown(trainer, trainer.eval_dataset["old_books"]))
    assert old.count("A") + 1 == old.count("B") == 15


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"memory": 5}, "memory has no effect"),
        ({"optimizer": "muon"}, "muon is for convolutions"),
        ({"lora_rank": 4}, "without adapter=lora"),
        ({"select": "loss"}, "select chooses among old data"),
        ({"pretrained_tasks": 1}, "leave out pretrained_tasks"),
        ({"max_tokens": 1}, "2 or more"),
        ({"data": "one.jsonl"}, "too few different chats"),
        ({"model": "mlp"}, "needs a language model"),
    ],
)
def test_refusals(settings, message):
    write("one.jsonl", [chat(*"ab")] * 3)
    given = {"model": model_with(TEMPLATE), "data": write("new.jsonl", [chat(*"ab"), chat(*"cd")])}
    with pytest.raises(ReplayBenchError, match=message):
        trainer_for(**given | settings)
