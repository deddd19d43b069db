"""`target=next-token`: each file or folder is a task, split into parts and packed into sequences."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from replaybench.data.cache import Store, cached
from replaybench.data.dataset import TEST, TRAIN, VALIDATION, Dataset, ReadOptions
from replaybench.data.options import allow_only
from replaybench.data.parts import PART_NAMES, PART_WORDS, part_in_name
from replaybench.data.progress import with_progress
from replaybench.errors import ReplayBenchError
from replaybench.pretrained.documents import files_of, read_documents
from replaybench.pretrained.hub import Pretrained
from replaybench.pretrained.loading import refuse_other_input, token_limit, tokenizer_of

_VERSION = 1
_DEFAULT_TOKENS = 64
_HELD_OUT = 0.1  # Of a task's characters, for each of validation and test.
_PIECE = 1 << 20  # Characters. A tokenizer needs a hundred times their memory.
_SAY_NOTHING = (*PART_WORDS, "input", "data", "text", "corpus")

Parts = dict[int, list[str]]


def read_corpora(source: object, options: ReadOptions, pretrained: Pretrained, max_tokens: int | None) -> Dataset:
    allow_only(options, "target=next-token", "text_column", "target")
    paths, text_column = _paths(source), options.text_column or ()
    names = _task_names(paths)

    def build(store: Store) -> Dataset:
        refuse_other_input(pretrained, "next-token")
        if (length := token_limit(pretrained, max_tokens, _DEFAULT_TOKENS)) < 2:
            raise ReplayBenchError("max_tokens must be 2 or more, since a sequence's first token is not predicted")
        tasks, notes = split_corpora(paths, text_column)
        blocks = {
            (task, part): _packed(texts, pretrained, length, f"{paths[task]}: its {PART_NAMES[part]} part")
            for task, parts in enumerate(tasks)
            for part, texts in parts.items()
        }
        task, part = np.repeat(list(blocks), [len(block) for block in blocks.values()], axis=0).T
        x = store(blocks.values())
        return Dataset(
            ",".join(names),
            "tokens",
            x,
            task,
            part.astype(np.int8),
            names,
            task,
            names,
            target="next-token",
            notes=notes,
        )

    places = [(path, path.resolve()) for path in paths]
    identity = ("corpora", _VERSION, places, text_column, pretrained.revision, max_tokens)
    dataset = cached(identity, [file for path in paths for file in files_of(path)], build)
    if options.root is not None:
        dataset.notes += (f"--root is not used: {dataset.name} needs none",)
    return dataset


def _paths(source: object) -> list[Path]:
    if isinstance(source, str) and not os.path.exists(source):  # noqa: PTH110 (Path.exists raises on a long name)
        source = [name.strip() for name in source.split(",") if name.strip()]
    given = [source] if isinstance(source, str | os.PathLike) else source
    if not (isinstance(given, list | tuple) and given and all(isinstance(one, str | os.PathLike) for one in given)):
        raise ReplayBenchError(
            "target=next-token reads files or folders, one for each task, as in --data a.txt,b.jsonl"
        )
    paths = [Path(os.path.expanduser(one)) for one in given]  # noqa: PTH111
    for index, path in enumerate(paths):
        if not os.path.exists(path):  # noqa: PTH110
            raise ReplayBenchError(f"{str(path)[:200]!r}: no such file or folder; give them as in --data a.txt,b.jsonl")
        if any(path.samefile(earlier) for earlier in paths[:index]):
            raise ReplayBenchError(f"{path}: is given twice, and each task needs its own text")
    return paths


def _task_names(paths: Sequence[Path]) -> tuple[str, ...]:
    """The shortest that tell the tasks apart. `shakespeare/input.txt` is called shakespeare."""
    whole = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (Path.resolve would follow links)
    stems = [path.name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem for path in whole]
    names = [
        path.parent.name if stem.lower() in _SAY_NOTHING else stem for path, stem in zip(whole, stems, strict=True)
    ]
    depth = 1
    while len(set(names)) < len(names) or not all(names):
        names, depth = [Path(*path.parts[-depth:]).as_posix() for path in whole], depth + 1
    return tuple(names)


def split_corpora(paths: Sequence[Path], text_column: tuple[str, ...]) -> tuple[list[Parts], tuple[str, ...]]:
    """Each task's texts by part, and notes. Neither a seed nor the tokenizer has a say in it."""
    tasks, notes, fields = [], [], set()
    part_of: dict[str, int] = {}  # By content and over all tasks, so that no copy of a held-out text is trained on.
    for path in paths:
        found = read_documents(path, text_column)
        parts, how = _split(path, found.by_file, part_of)
        tasks.append(parts)
        notes.append(f"{path}: {'; '.join([*found.notes, how])}")
        fields.update(found.fields)
    if unknown := [name for name in text_column if name not in fields]:
        raise ReplayBenchError(f"text_column names {unknown[0]!r}, which is a field of no JSON record in the data")
    return tasks, tuple(notes)


def _split(path: Path, by_file: dict[Path, list[str]], part_of: dict[str, int]) -> tuple[Parts, str]:
    named = {file: part_in_name(file.relative_to(path).parts[0]) if file != path else None for file in by_file}
    if None in named.values() or not any(by_file[file] for file in by_file if named[file] == TRAIN):
        named = dict.fromkeys(by_file, TRAIN)
    given = {part: [text for file in by_file if named[file] == part for text in by_file[file]] for part in PART_NAMES}
    lacking = [part for part in (TEST, VALIDATION) if not given[part]]
    for part in (TEST, VALIDATION):
        for text in given[part]:
            part_of.setdefault(text, part)
    pool = [text for text in given[TRAIN] if part_of.get(text, TRAIN) == TRAIN]
    by_document = len(set(given[TRAIN])) > len(lacking)
    if by_document:
        _hold_out_documents(given[TRAIN], lacking, part_of)
    for text in given[TRAIN]:
        part_of.setdefault(text, TRAIN)
    every = [text for texts in by_file.values() for text in texts]
    parts = {part: [text for text in every if part_of[text] == part] for part in PART_NAMES}
    if not lacking:
        return parts, "the parts follow the files' names"
    if not by_document:
        parts[TRAIN] = []
        for text in dict.fromkeys(pool):
            for part, block in zip((TRAIN, *sorted(lacking)), _blocks(text, len(lacking)), strict=True):
                parts[part].append(block)
    held = "whole documents are" if by_document else "the end of the text is"
    return parts, f"{held} held out for {' and '.join(PART_NAMES[part] for part in sorted(lacking))}"


def _hold_out_documents(texts: list[str], lacking: list[int], part_of: dict[str, int]) -> None:
    sizes = Counter[str]()
    for text in texts:
        sizes[text] += len(text)
    shuffled = sorted(sizes, key=lambda text: hashlib.sha256(text.encode()).digest())
    shuffled.remove(max(shuffled, key=sizes.__getitem__))  # The largest is always trained on.
    wanted = round(_HELD_OUT * sizes.total())
    for part in lacking:
        size = sum(own for text, own in sizes.items() if part_of.get(text) == part)
        free = [text for text in shuffled if text not in part_of]
        for text in free[: len(free) - (part != lacking[-1])]:  # One is left for the other part.
            if size < wanted and size + sizes[text] <= 2 * wanted:
                part_of[text], size = part, size + sizes[text]
        if not size and free:
            part_of[min(free, key=sizes.__getitem__)] = part


def _blocks(text: str, count: int) -> list[str]:
    """The text without its last `count` tenths, and then each of those."""
    cuts = [_near_line_end(text, int(len(text) * (1 - _HELD_OUT * left))) for left in range(count, 0, -1)]
    return [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]


def _near_line_end(text: str, position: int) -> int:
    """Just after a line's end, or else just before a space, if there is one close ahead."""
    stop = position + min(1000, len(text) // 50)
    return text.find("\n", position, stop) + 1 or max(text.find(" ", position, stop), position)


def _packed(texts: list[str], pretrained: Pretrained, length: int, origin: str) -> np.ndarray:
    """Documents follow each other, with the model's own markers between. What fills no sequence is dropped."""
    tokens = np.concatenate([np.empty(0, np.int32), *_tokens(texts, pretrained)])
    if len(tokens) < length:
        raise ReplayBenchError(
            f"{origin} has {len(tokens)} tokens, too few for a sequence of {length}; add text or lower max_tokens"
        )
    return tokens[: len(tokens) // length * length].reshape(-1, length)


def _tokens(texts: list[str], pretrained: Pretrained) -> Iterator[np.ndarray]:
    tokenizer = tokenizer_of(pretrained)
    opening = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    for text in with_progress(texts, "Tokenizing"):
        cuts = [_near_line_end(text, position) for position in range(_PIECE, len(text), _PIECE)]
        yield np.array(opening, np.int32)
        for start, stop in pairwise([0, *cuts, len(text)]):
            yield np.array(tokenizer(text[start:stop], add_special_tokens=False, verbose=False)["input_ids"], np.int32)
        yield np.array(closing, np.int32)
