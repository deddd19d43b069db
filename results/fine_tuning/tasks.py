"""The new tasks, and the general requests whose answers tuning should leave alone."""

import csv
import json
import os
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Pair = tuple[str, str]  # A request and its answer.

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUESTS = 48
_LONGEST_REQUEST = 400  # In characters.
_OPENING_WORDS = 10


@dataclass(frozen=True)
class Task:
    model: str
    data: str
    steps: int
    batch: int
    held_out: int

    @property
    def is_chat(self) -> bool:
        return self.model == CHAT_MODEL

    def rows(self, pairs: list[Pair]) -> list[dict[str, Any]]:
        if self.is_chat:
            return [
                {"prompt": [{"role": "user", "content": asked}], "completion": [{"role": "assistant", "content": said}]}
                for asked, said in pairs
            ]
        return [{"prompt": f"{asked}\n", "completion": said} for asked, said in pairs]

    def new_data(self, seed: int, part: str) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """What a seed trains on and is measured on. Validation rows come from the training file."""
        pairs = _shuffled(_PAIRS[self.data]("train"), seed)
        measured = pairs if part == "validation" else _shuffled(_PAIRS[self.data]("test"), seed)
        return self.rows(pairs[: self.steps * self.batch]), self.rows(measured[-self.held_out :])

    def peoples_data(self) -> list[dict[str, Any]]:
        """Self-Instruct's seed tasks, apart from those that serve as validation requests."""
        pairs = [pair for pair in _seed_tasks()[REQUESTS:] if len(pair[1]) < _LONGEST_REQUEST]
        return self.rows(pairs) if self.is_chat else [{"text": f"{asked}\n{said}"} for asked, said in pairs]

    def general_requests(self, part: str) -> list[str]:
        """A base model gets the first words of each, to continue."""
        pairs = _seed_tasks()[:REQUESTS] if part == "validation" else _general("user_oriented_instructions", 100)
        return [asked if self.is_chat else " ".join(asked.split()[:_OPENING_WORDS]) for asked, _ in pairs]


TASKS = {
    "banking77": Task(CHAT_MODEL, "banking77", steps=20, batch=6, held_out=64),
    "gsm8k": Task(CHAT_MODEL, "gsm8k", steps=10, batch=3, held_out=16),
    "base": Task("distilbert/distilgpt2", "banking77", steps=20, batch=6, held_out=64),
}


def _path(name: str) -> Path:
    return Path(os.environ["REPLAYBENCH_DATA"], name)


def _records(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in _path(name).read_bytes().splitlines()]


def _banking77(part: str) -> list[Pair]:
    with _path(f"banking77/{part}.csv").open(encoding="utf-8", newline="") as file:
        return [(row["text"], row["category"]) for row in csv.DictReader(file)]


def _gsm8k(part: str) -> list[Pair]:
    pairs = [(record["question"], record["answer"]) for record in _records(f"text/gsm8k/{part}.jsonl")]
    return [(asked, said) for asked, said in pairs if len(asked + said) < _LONGEST_REQUEST]


_PAIRS = {"banking77": _banking77, "gsm8k": _gsm8k}


def _general(name: str, first: int = 0) -> list[Pair]:
    instances = [(task["instruction"], task["instances"][0]) for task in _records(f"general/{name}.jsonl")[first:]]
    pairs = [
        (f"{instruction}\n\n{instance['input']}".strip(), instance["output"]) for instruction, instance in instances
    ]
    return [pair for pair in pairs if len(pair[0]) < _LONGEST_REQUEST]


def _seed_tasks() -> list[Pair]:
    return _shuffled(_general("seed_tasks"), 0)


def _shuffled(pairs: list[Pair], seed: int) -> list[Pair]:
    return random.Random(seed).sample(pairs, len(pairs))
