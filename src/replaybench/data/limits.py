"""Sizes that a file may declare and options that a source can use. They are checked before anything is read."""

from dataclasses import asdict

from replaybench.data.dataset import ReadOptions
from replaybench.errors import ReplayBenchError

GIB = 1 << 30
MAX_ARRAY_BYTES = 8 * GIB  # One array, pickle or parquet row group, which is held in memory.
MAX_TABLE_BYTES = GIB // 2
MAX_COLUMNS = 100_000  # Of a text table.
MAX_UNPACKED_BYTES = 64 * GIB  # An unpacked archive or a decoded data set, which is on disk.
MAX_ARCHIVE_MEMBERS = 2_000_000
MAX_IMAGE_PIXELS = 80_000_000
MAX_IMAGE_SIZE = 1024
MAX_GENERATED_PER_CONFIGURATION = 100_000


def check_bytes(origin: object, declared: int, limit: int, advice: str = "") -> None:
    if declared > limit:
        size = f"{declared / GIB:,.1f} GiB or more, over the limit of {limit / GIB:g} GiB"
        raise ReplayBenchError(f"{origin}: needs {size}{advice}")


def check_values(options: ReadOptions) -> None:
    size = options.image_size
    if size is not None and not (isinstance(size, int) and 1 <= size <= MAX_IMAGE_SIZE):
        raise ReplayBenchError(f"--image-size must be a whole number from 1 to {MAX_IMAGE_SIZE}, not {size!r}")


def allow_only(options: ReadOptions, source: object, *usable: str) -> None:
    """Labelled samples of any kind can be grouped, so `group_column` is checked where they are."""
    usable += ("root",) if source == "target=next-token" else ("root", "group_column")
    for name, value in asdict(options).items():
        if value is not None and name not in usable:
            value = ",".join(value) if isinstance(value, tuple) else str(value).lower() if name == "header" else value
            option = "--image-size" if name == "image_size" else f"--set {name}={value}"
            raise ReplayBenchError(f"{option} does not apply to {source}")
