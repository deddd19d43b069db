"""The sizes that a file may declare. They are checked before its content is read."""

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
