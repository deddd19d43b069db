"""Which documents of a corpus are for training, for validation and for testing."""

import hashlib
from collections import Counter
from itertools import pairwise
from pathlib import Path

from replaybench.data.dataset import TEST, TRAIN, VALIDATION
from replaybench.data.parts import PART_NAMES, PART_WORDS, part_in_name
from replaybench.errors import ReplayBenchError

_HELD_OUT = 0.1  # Of a task's characters, for each of validation and test.
_DATA_SUFFIXES = ("", ".txt", ".json", ".jsonl", ".ndjson", ".raw", ".tokens")

Parts = dict[int, list[str]]


class Splitter:
    """Splits tasks by their documents' content, so that no task trains on a copy of what another holds out."""

    def __init__(self) -> None:
        self._tasks: list[list[str]] = []
        self._part_of: dict[str, int] = {}
        self._held_out_ends: dict[str, list[int]] = {}  # The parts that a document's last tenths go to.

    def add(self, path: Path, by_file: dict[Path, list[str]]) -> str:
        """Adds a task, and says how it is split."""
        named, part_of = _named_parts(path, by_file), self._part_of
        self._tasks.append([text for texts in by_file.values() for text in texts])
        given = {
            part: [text for file in by_file if named[file] == part for text in by_file[file]] for part in PART_NAMES
        }
        lacking = [part for part in (TEST, VALIDATION) if not given[part]]
        for part in (TEST, VALIDATION):
            for text in given[part]:
                part_of.setdefault(text, part)
        by_document = len(set(given[TRAIN])) > len(lacking)
        if by_document:
            _hold_out_documents(given[TRAIN], lacking, part_of)
        for text in given[TRAIN]:
            if part_of.setdefault(text, TRAIN) == TRAIN and not by_document:
                self._held_out_ends[text] = sorted({*lacking, *self._held_out_ends.get(text, ())})
        if not lacking:
            return "the parts follow the files' names"
        held = "whole documents are" if by_document else "the end of the text is"
        return f"{held} held out for {' and '.join(PART_NAMES[part] for part in sorted(lacking))}"

    def tasks(self) -> list[Parts]:
        return [self._parts(texts) for texts in self._tasks]

    def _parts(self, texts: list[str]) -> Parts:
        parts: Parts = {part: [] for part in PART_NAMES}
        for text in texts:
            if text not in self._held_out_ends:
                parts[self._part_of[text]].append(text)
        for text in dict.fromkeys(texts):
            if ends := self._held_out_ends.get(text):
                for part, block in zip((TRAIN, *ends), _blocks(text, len(ends)), strict=True):
                    parts[part].append(block)
        return parts


def _named_parts(path: Path, by_file: dict[Path, list[str]]) -> dict[Path, int]:
    """The part that each file's name or folder states. Where they do not state parts, all is for training."""
    stated = {file: [part_in_name(step) for step in file.relative_to(path).parts] for file in by_file}
    named = {file: found[0] for file, parts in stated.items() if (found := [one for one in parts if one is not None])}
    strays = [file for file in by_file if file not in named and by_file[file]]
    has_training = any(by_file[file] for file in named if named[file] == TRAIN)
    if has_training and not strays:
        return dict.fromkeys(by_file, TRAIN) | named
    if held_out := _plainly_held_out(path, by_file, named):
        name = held_out.relative_to(path)
        if strays:
            raise ReplayBenchError(
                f"{strays[0]}: lies beside {name}, but names no part; put train, val or test in its name, "
                "or move it away"
            )
        raise ReplayBenchError(f"{path}: has {name}, but no file with train in its name; add one, or give one file")
    return dict.fromkeys(by_file, TRAIN)


def _plainly_held_out(path: Path, by_file: dict[Path, list[str]], named: dict[Path, int]) -> Path | None:
    """A file that must not be pooled with the others. Among programs and novels, `test` is only a word."""
    data = [file for file in named if Path(file.name.lower().removesuffix(".gz")).suffix in _DATA_SUFFIXES]
    held_out = [file for file in data if named[file] != TRAIN]
    for file in held_out:
        if file.parent == path and file.name.lower().partition(".")[0] in PART_WORDS and len(by_file) > 1:
            return file
    sizes = {file: sum(map(len, texts)) for file, texts in by_file.items()}
    is_much = 3 * sum(sizes[file] for file in data) > sum(sizes.values())
    return held_out[0] if is_much and len({named[file] for file in data}) > 1 else None


def _hold_out_documents(texts: list[str], lacking: list[int], part_of: dict[str, int]) -> None:
    sizes = Counter[str]()
    for text in texts:
        sizes[text] += len(text)
    shuffled = sorted(sizes, key=lambda text: hashlib.sha256(text.encode()).digest())
    shuffled.remove(max(shuffled, key=sizes.__getitem__))  # The largest is always trained on.
    wanted = round(_HELD_OUT * sizes.total())
    for part in lacking:
        size = sum(length for text, length in sizes.items() if part_of.get(text) == part)
        free = [text for text in shuffled if text not in part_of]
        for text in free[: len(free) - (part != lacking[-1])]:  # One is left for the other part.
            if size < wanted and size + sizes[text] <= 2 * wanted:
                part_of[text], size = part, size + sizes[text]
        if not size and free:
            part_of[min(free, key=sizes.__getitem__)] = part


def _blocks(text: str, count: int) -> list[str]:
    """The text without its last `count` tenths, and then each of those."""
    cuts = [near_line_end(text, int(len(text) * (1 - _HELD_OUT * left))) for left in range(count, 0, -1)]
    return [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]


def near_line_end(text: str, position: int) -> int:
    """Just after a line's end, or else just before a space, if there is one close ahead."""
    stop = position + min(1000, len(text) // 50)
    return text.find("\n", position, stop) + 1 or max(text.find(" ", position, stop), position)
