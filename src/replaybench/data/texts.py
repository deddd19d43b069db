"""Texts as rows of bytes that all have one width."""

from collections.abc import Iterator, Sequence

import numpy as np

from replaybench.data.limits import GIB
from replaybench.errors import ReplayBenchError

_LONGEST = 1 << 17  # Bytes, which make some 30,000 tokens.
_ALWAYS_KEPT = 1 << 12
_MOST_MERGED = 0.01  # A few texts that become equal are kept together as copies.
_BLOCK_BYTES = 1 << 24


def text_blocks(texts: Sequence[str], origin: object, notes: list[str]) -> Iterator[np.ndarray]:
    """Every row takes the longest one's room, so a few very long texts among many are cut."""
    sizes = np.fromiter((len(text.encode(errors="replace")) for text in texts), np.int64)
    width = min(int(sizes.max(initial=1)), _LONGEST, max(_ALWAYS_KEPT, GIB // len(texts)))
    if long := [texts[row] for row in np.flatnonzero(sizes > width).tolist()]:
        if len(set(long)) - len({_cut(text, width) for text in long}) > _MOST_MERGED * len(texts):
            raise ReplayBenchError(
                f"{origin}: many texts differ only after their first {width:,} bytes, which are all that is kept; "
                "remove the beginning that they share"
            )
        notes.append(f"{len(long):,} texts are cut to their first {width:,} bytes")
    step = max(1, _BLOCK_BYTES // width)
    for start in range(0, len(texts), step):
        yield np.array([_cut(text, width) for text in texts[start : start + step]], f"S{width}")


def _cut(text: str, width: int) -> bytes:
    return text.encode(errors="replace")[:width].decode(errors="ignore").encode()
