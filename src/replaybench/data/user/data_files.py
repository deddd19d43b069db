"""Which of a folder's files hold its data, and the part that each one names."""

import re
from collections.abc import Callable
from pathlib import Path

from replaybench.data.dataset import TRAIN, ReadOptions
from replaybench.data.parts import PART_WORDS, PartFiles, part_in_name
from replaybench.data.reading import Reading
from replaybench.data.user.listed import take_parts_from_folders
from replaybench.data.user.npz import read_npz_files
from replaybench.data.user.parquet import read_parquet
from replaybench.data.user.tables import read_text_tables
from replaybench.errors import ReplayBenchError

PLAIN_SUFFIXES = (".data", ".data-numeric", ".test", ".dat", ".txt", ".data.gz", ".test.gz", ".txt.gz")
JSON_SUFFIXES = (".json", ".json.gz")
# In a folder the first kind that is there wins, unless only a later one is divided into parts.
_READERS: dict[tuple[str, ...], Callable[[Path, PartFiles, ReadOptions], Reading]] = {
    (".parquet",): read_parquet,
    (".npz",): read_npz_files,
    (".csv", ".tsv", ".tab", ".csv.gz", ".tsv.gz"): read_text_tables,
    (".jsonl", ".ndjson", ".jsonl.gz"): read_text_tables,
    (".xlsx",): read_text_tables,
    PLAIN_SUFFIXES: read_text_tables,
    JSON_SUFFIXES: read_text_tables,
}
DATA_SUFFIXES = tuple(suffix for suffixes in _READERS for suffix in suffixes)
_NOT_DATA = re.compile(
    r".*(sample|gender).?submission.*|submission.?(format|sample|example).*|(readme|licen[cs]e)\.txt"
    r"|dataset.(infos?|metadata)\.json",
    re.IGNORECASE,
)
_SHARD = re.compile(r"-\d+-of-\d+.*")


def may_hold_data(file: Path) -> bool:
    return file.name.lower().endswith(DATA_SUFFIXES) and not _NOT_DATA.fullmatch(file.name)


def read_data_files(folder: Path, files: list[Path], options: ReadOptions) -> Reading:
    """The one data set among these files, which all have one of the `DATA_SUFFIXES`."""
    kinds = {suffixes: [file for file in files if file.name.lower().endswith(suffixes)] for suffixes in _READERS}
    divided = [suffixes for suffixes, found in kinds.items() if len(set(map(_plain_part, found)) - {None}) > 1]
    kind = next(suffixes for suffixes, found in kinds.items() if found)
    # A lone file gives way to a format that is divided into parts. Plain text is the exception, since train.txt and
    # test.txt beside another table usually just list names.
    if divided and divided[0] != PLAIN_SUFFIXES and len(kinds[kind]) == 1:
        kind = divided[0]
    chosen = _part_files(folder, kinds[kind])
    reading = _READERS[kind](folder if len(chosen) > 1 else next(iter(chosen)), chosen, options)
    take_parts_from_folders(reading, folder)
    unused = [file for file in files if file not in chosen]
    _refuse_unused_part(reading, [file for file in unused if file not in kinds[kind]], next(iter(chosen)))
    if unused:
        reading.notes.append(f"these files are not used: {', '.join(file.name for file in unused[:5])}")
    return reading


def _plain_part(file: Path) -> int | None:
    """The part that is a file's whole name, as in `test.csv` but not in `test_log.csv`."""
    return PART_WORDS.get(_SHARD.sub("", file.name.lower()).partition(".")[0])


def _refuse_unused_part(reading: Reading, others: list[Path], used: Path) -> None:
    """Refuses to pass over a held-out part, since a new split would test on other samples than the user meant."""
    for file in others:
        if (part := _plain_part(file)) not in (None, TRAIN) and part not in reading.part:
            raise ReplayBenchError(
                f"{file}: names a part, but cannot be read together with {used.name}; save the parts in one format, "
                f"add a column called split, or give {used.name} alone to have it split anew"
            )


def _part_files(folder: Path, files: list[Path]) -> PartFiles:
    """A single file, or the files of one data set that their names or folders assign to parts."""
    if len(files) == 1:
        return {files[0]: None}
    parts, homes = {}, set()
    for file in files:
        for holder in (file, file.parent):
            if holder != folder and (part := part_in_name(holder.name)) is not None:
                parts[file] = part
                # Shards differ only by their numbers; anything else marks another data set or version.
                homes.add((part, holder.parent, _SHARD.sub("", holder.name)))
                break
    # A file may be the training part without saying so: adult.data beside adult.test, or labels.csv beside test.csv.
    rest = [file for file in files if file not in parts and re.search(r"\.data\b|^labels\.", file.name.lower())]
    if parts and TRAIN not in parts.values() and len(rest) == 1:
        parts[rest[0]] = TRAIN
        homes.add((TRAIN, rest[0].parent, rest[0].name))
    if not parts or len({home[1] for home in homes}) > 1 or len(homes) > len(set(parts.values())):
        listed = ", ".join(str(file.relative_to(folder)) for file in files[:4])
        raise ReplayBenchError(
            f"{folder}: holds several data files ({listed}); give one, or a folder with one train and one test file"
        )
    return dict(sorted(parts.items(), key=lambda item: item[1]))
