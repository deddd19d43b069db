"""`target=next-token`: each file or folder is a task, split into parts and packed into sequences."""

import os
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from replaybench.data.cache import Store, cached
from replaybench.data.dataset import Dataset, ReadOptions, allow_only
from replaybench.data.parts import PART_NAMES, PART_WORDS
from replaybench.data.progress import with_progress
from replaybench.errors import ReplayBenchError
from replaybench.pretrained.corpus_parts import Parts, Splitter, near_line_end
from replaybench.pretrained.documents import Document, files_of, read_documents
from replaybench.pretrained.hub import Pretrained
from replaybench.pretrained.loading import refuse_other_input, token_limit, tokenizer_of

_VERSION = 4
_DEFAULT_TOKENS = 64
_PIECE = 1 << 20  # Characters. A tokenizer needs a hundred times their memory.
_SAY_NOTHING = (*PART_WORDS, "input", "data", "text", "corpus")


def read_corpora(source: object, options: ReadOptions, pretrained: Pretrained, max_tokens: int | None) -> Dataset:
    allow_only(options, "target=next-token", "text_column", "target", "encoding")
    paths, text_column = paths_in(source), options.text_column or ()
    names = task_names(paths)

    def build(store: Store) -> Dataset:
        refuse_other_input(pretrained, "next-token")
        if (length := token_limit(pretrained, max_tokens, _DEFAULT_TOKENS)) < 2:
            raise ReplayBenchError("max_tokens must be 2 or more, since a sequence's first token is not predicted")
        tasks, notes = split_corpora(paths, text_column, options.encoding)
        blocks = {
            (task, part): _packed(documents, pretrained, length, f"{paths[task]}: its {PART_NAMES[part]} part")
            for task, parts in enumerate(tasks)
            for part, documents in parts.items()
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
    identity = ("corpora", _VERSION, places, text_column, options.encoding, pretrained.revision, max_tokens)
    dataset = cached(identity, [file for path in paths for file in files_of(path)], build)
    if options.root is not None:
        dataset.notes += (f"--root is not used: {dataset.name} needs none",)
    return dataset


def paths_in(source: object) -> list[Path]:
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


def task_names(paths: Sequence[Path]) -> tuple[str, ...]:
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


def split_corpora(
    paths: Sequence[Path], text_column: tuple[str, ...], encoding: str | None = None, sparing: bool = False
) -> tuple[list[Parts], tuple[str, ...]]:
    """Each task's documents by part, and notes. Neither a seed nor the tokenizer has a say in it."""
    splitter, notes, fields = Splitter(sparing), [], set()
    for path in paths:
        found = read_documents(path, text_column, encoding)
        how = splitter.add(path, found.by_file)
        notes.append(f"{path}: {'; '.join([*found.notes, how])}")
        fields.update(found.fields)
    if unknown := [name for name in text_column if name not in fields]:
        raise ReplayBenchError(f"text_column names {unknown[0]!r}, which is a field of no JSON record in the data")
    return splitter.tasks(), tuple(notes)


def _packed(documents: list[Document], pretrained: Pretrained, length: int, origin: str) -> np.ndarray:
    """A chat is plain text here, since a run learns every token. What fills no sequence is dropped."""
    tokens = joined_tokens(list(map(str, documents)), pretrained)
    if len(tokens) < length:
        raise ReplayBenchError(
            f"{origin} has {len(tokens)} tokens, too few for a sequence of {length}; add text or lower max_tokens"
        )
    return tokens[: len(tokens) // length * length].reshape(-1, length)


def joined_tokens(texts: list[str], pretrained: Pretrained) -> np.ndarray:
    """The texts follow each other, with the model's own markers between."""
    return np.concatenate([np.empty(0, np.int32), *_tokens(texts, pretrained)])


def _tokens(texts: list[str], pretrained: Pretrained) -> Iterator[np.ndarray]:
    tokenizer = tokenizer_of(pretrained)
    opening = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    for text in with_progress(texts, "Tokenizing"):
        cuts = [near_line_end(text, position) for position in range(_PIECE, len(text), _PIECE)]
        yield np.array(opening, np.int32)
        for start, stop in pairwise([0, *cuts, len(text)]):
            yield np.array(tokenizer(text[start:stop], add_special_tokens=False, verbose=False)["input_ids"], np.int32)
        yield np.array(closing, np.int32)
