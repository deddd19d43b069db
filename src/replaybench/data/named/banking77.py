"""Banking77, by Casanueva, Temčinas, Gerz, Henderson and Vulić (2020) of PolyAI; CC BY 4.0."""

from pathlib import Path

from replaybench.data.dataset import TEST, TRAIN, Dataset, ReadOptions
from replaybench.data.named.download import download
from replaybench.data.named.search import data_root, places
from replaybench.data.parts import PartFiles
from replaybench.data.reading import Reading, cached_reading, note_unofficial_counts
from replaybench.data.user.tables import read_text_tables
from replaybench.errors import ReplayBenchError

_NAME = "banking77"
_FILES = {"train.csv": TRAIN, "test.csv": TEST}
_FOLDERS = ("banking77", "banking_77", "banking-77", "banking_data")


def load_banking77(options: ReadOptions) -> Dataset:
    root = data_root(options)
    folder = _find(root) or download(_NAME, root)
    files: PartFiles = {folder / name: part for name, part in _FILES.items()}

    def read() -> Reading:
        reading = read_text_tables(folder, files, ReadOptions(text_column=("text",)))
        if len(reading.class_names) != 77:
            raise ReplayBenchError(f"{folder}: is not {_NAME}; it has {len(reading.class_names):,} classes, not 77")
        note_unofficial_counts(reading, 10_003, 3_080)
        return reading

    return cached_reading(_NAME, folder, options, files, read)


def _find(root: Path) -> Path | None:
    """Many data sets have a train.csv and a test.csv, so the folder's name or the first class must match too."""
    for place in places(root):
        if set(_FILES) <= set(place.files) and (place.path.name.lower() in _FOLDERS or _starts_alike(place.path)):
            return place.path
    return None


def _starts_alike(folder: Path) -> bool:
    try:
        with (folder / "train.csv").open("rb") as file:
            return b",card_arrival" in file.read(200)
    except OSError:
        return False
