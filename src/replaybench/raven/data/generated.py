"""Generated problems, as a data set or as files in the published layout."""

from pathlib import Path

import numpy as np

from replaybench.data.cache import Store, cached, check_disk
from replaybench.data.dataset import Dataset, ReadOptions
from replaybench.data.limits import MAX_GENERATED_PER_CONFIGURATION
from replaybench.data.progress import with_progress
from replaybench.errors import ReplayBenchError, explaining_os_errors
from replaybench.files import write_atomically
from replaybench.raven.data.assembly import Entry, assemble, check_count, checked_size
from replaybench.raven.data.configurations import CONFIGURATIONS
from replaybench.raven.data.drawing import draw_problem
from replaybench.raven.data.npz import encode_problem, read_problem
from replaybench.raven.data.problems import Problem, make_problem

GENERATOR_VERSION = 1  # Raise this with any change to the problems or their pixels, so that caches are rebuilt.
_SEED = 0
_SPLITS = ("train",) * 6 + ("val",) * 2 + ("test",) * 2


def generated_raven(options: ReadOptions) -> Dataset:
    """The same data set that `read_raven` would read from the files of `write_raven` with its default seed."""
    size = checked_size(options.image_size, default=32)
    check_count(options.per_configuration)
    count = options.per_configuration or 2000

    def build(store: Store) -> Dataset:
        entries = _entries(count)
        check_disk(f"per_configuration={count}", len(entries) * 16 * size**2, "; lower it, or --image-size")
        problems = ((entry, _problem(entry, _SEED)) for entry in entries)
        drawn = ((entry, draw_problem(problem), problem.target) for entry, problem in problems)
        return assemble("raven-generated", drawn, len(entries), size, store)

    return cached(("raven-generated", GENERATOR_VERSION, _SEED, count, size), (), build)


def write_raven(folder: Path, per_configuration: int, seed: int = _SEED) -> None:
    """Write the files that are missing. If `folder` holds any other problems, write nothing and raise."""
    check_count(per_configuration)
    entries = {
        folder / CONFIGURATIONS[entry.task].folder / f"RAVEN_{entry.k}_{entry.split}.npz": entry
        for entry in _entries(per_configuration)
    }
    for path in with_progress(_existing_files(folder), "Checking existing files"):
        if path not in entries or not _holds(path, _problem(entries.pop(path), seed)):
            raise ReplayBenchError(
                f"{path} is not one of the {per_configuration} problems per configuration of seed {seed}; "
                "choose an empty folder"
            )
    for path, entry in with_progress(entries.items(), "Generating RAVEN problems"):
        problem = _problem(entry, seed)
        write_atomically(path, encode_problem(problem, draw_problem(problem)))


def _entries(per_configuration: int) -> list[Entry]:
    if per_configuration > MAX_GENERATED_PER_CONFIGURATION:
        raise ReplayBenchError(f"per_configuration should be at most {MAX_GENERATED_PER_CONFIGURATION:,}")
    return [Entry(task, k, _SPLITS[k % 10]) for task in range(len(CONFIGURATIONS)) for k in range(per_configuration)]


def _problem(entry: Entry, seed: int) -> Problem:
    return make_problem(CONFIGURATIONS[entry.task], entry.k, seed)


def _existing_files(folder: Path) -> list[Path]:
    subfolders = [folder / configuration.folder for configuration in CONFIGURATIONS]
    with explaining_os_errors("read", folder):
        paths = [path for subfolder in subfolders if subfolder.is_dir() for path in subfolder.iterdir()]
    return sorted(path for path in paths if path.suffix in (".npz", ".xml") and not path.name.startswith("."))


def _holds(path: Path, problem: Problem) -> bool:
    image, target = read_problem(path)
    return target == problem.target and np.array_equal(image, draw_problem(problem))
