"""Which documents of a corpus are for training, for validation and for testing."""

import hashlib
from collections import Counter
from itertools import pairwise
from pathlib import Path

from replaybench.data.dataset import TEST, TRAIN, VALIDATION
from replaybench.data.parts import PART_NAMES, PART_WORDS, part_in_name
from replaybench.errors import ReplayBenchError
from replaybench.pretrained.documents import Document
from replaybench.pretrained.records import Chat, suffix_of

_HELD_OUT = 0.1  # Of a task's characters, for each of validation and test.
_ENOUGH_TO_VALIDATE = 50_000  # Characters.
_FEWEST_TO_SPARE_ONE = 10
_DATA_SUFFIXES = ("", ".txt", ".json", ".jsonl", ".ndjson", ".raw", ".tokens")

Parts = dict[int, list[Document]]
ByFile = dict[Path, list[Document]]


class Splitter:
    """Splits tasks by their documents' content, so that no task trains on a copy of what another holds out.

    For a model that will be deployed it is `sparing`: it makes no test part, and only a small one for validation.
    """

    def __init__(self, sparing: bool = False) -> None:
        self._sparing = sparing
        self._tasks: list[list[Document]] = []
        self._part_of: dict[Document, int] = {}
        self._held_out_ends: dict[Document, list[int]] = {}  # The parts that a text's ends go to.
        self._end_shares: dict[Document, float] = {}

    def add(self, path: Path, by_file: ByFile) -> str:
        """Adds a task, and says how it is split."""
        named, part_of = _named_parts(path, by_file), self._part_of
        self._tasks.append([document for documents in by_file.values() for document in documents])
        given = {
            part: [each for file in by_file if named[file] == part for each in by_file[file]] for part in PART_NAMES
        }
        lacking = [part for part in ((VALIDATION,) if self._sparing else (TEST, VALIDATION)) if not given[part]]
        for part in (TEST, VALIDATION):
            for document in given[part]:
                part_of.setdefault(document, part)
        size = sum(len(str(document)) for document in given[TRAIN])
        share = min(_HELD_OUT, _ENOUGH_TO_VALIDATE / size) if self._sparing else _HELD_OUT
        by_document = self._is_split_by_document(path, set(given[TRAIN]), lacking)
        if by_document:
            _hold_out_documents(given[TRAIN], lacking, share, part_of)
        for document in given[TRAIN]:
            if part_of.setdefault(document, TRAIN) == TRAIN and not by_document:
                self._held_out_ends[document] = sorted({*lacking, *self._held_out_ends.get(document, ())})
                self._end_shares[document] = share
        if not lacking:
            return "the parts follow the files' names"
        held = "whole documents are" if by_document else "the end of the text is"
        return f"{held} held out for {' and '.join(PART_NAMES[part] for part in sorted(lacking))}"

    def tasks(self) -> list[Parts]:
        return [self._parts(documents) for documents in self._tasks]

    def _is_split_by_document(self, path: Path, distinct: set[Document], lacking: list[int]) -> bool:
        """If not, the end of each text is held out."""
        if not any(isinstance(document, Chat) for document in distinct):
            return len(distinct) >= (_FEWEST_TO_SPARE_ONE if self._sparing and lacking else len(lacking) + 1)
        if len(distinct) <= len(lacking):
            raise ReplayBenchError(f"{path}: has too few different chats to hold any out; add more")
        return True

    def _parts(self, documents: list[Document]) -> Parts:
        parts: Parts = {part: [] for part in PART_NAMES}
        for document in documents:
            if document not in self._held_out_ends:
                parts[self._part_of[document]].append(document)
        for document in dict.fromkeys(documents):
            if ends := self._held_out_ends.get(document):
                blocks = _blocks(str(document), len(ends), self._end_shares[document])
                for part, block in zip((TRAIN, *ends), blocks, strict=True):
                    parts[part].append(block)
        return parts


def _named_parts(path: Path, by_file: ByFile) -> dict[Path, int]:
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


def _plainly_held_out(path: Path, by_file: ByFile, named: dict[Path, int]) -> Path | None:
    """A file that must not be pooled with the others. Among programs and novels, `test` is only a word."""
    data = [file for file in named if suffix_of(file) in _DATA_SUFFIXES]
    held_out = [file for file in data if named[file] != TRAIN]
    for file in held_out:
        if file.parent == path and file.name.lower().partition(".")[0] in PART_WORDS and len(by_file) > 1:
            return file
    sizes = {file: sum(len(str(each)) for each in documents) for file, documents in by_file.items()}
    is_much = 3 * sum(sizes[file] for file in data) > sum(sizes.values())
    return held_out[0] if is_much and len({named[file] for file in data}) > 1 else None


def _hold_out_documents(
    documents: list[Document], lacking: list[int], share: float, part_of: dict[Document, int]
) -> None:
    sizes = Counter[Document]()
    for document in documents:
        sizes[document] += len(str(document))
    shuffled = sorted(sizes, key=lambda document: hashlib.sha256(str(document).encode()).digest())
    shuffled.remove(max(shuffled, key=sizes.__getitem__))  # The largest is always trained on.
    wanted = round(share * sizes.total())
    for part in lacking:
        size = sum(length for document, length in sizes.items() if part_of.get(document) == part)
        free = [document for document in shuffled if document not in part_of]
        for document in free[: len(free) - (part != lacking[-1])]:  # One is left for the other part.
            if size < wanted and size + sizes[document] <= 2 * wanted:
                part_of[document], size = part, size + sizes[document]
        if not size and free:
            part_of[min(free, key=sizes.__getitem__)] = part


def _blocks(text: str, count: int, share: float) -> list[str]:
    """The text without its last `count` pieces, and then each of those. A piece is this share of the text."""
    cuts = [near_line_end(text, int(len(text) * (1 - share * left))) for left in range(count, 0, -1)]
    return [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]


def near_line_end(text: str, position: int) -> int:
    """Just after a line's end, or else just before a space, if there is one close ahead."""
    stop = position + min(1000, len(text) // 50)
    return text.find("\n", position, stop) + 1 or max(text.find(" ", position, stop), position)
