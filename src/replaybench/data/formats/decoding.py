"""Turning bytes into text, for tables, corpora and study files alike. Nothing is guessed."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from replaybench.errors import ReplayBenchError

# UTF-32 comes first, since one of its marks starts like UTF-16's.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
_REMEDY = "save it as UTF-8, or name its encoding, as in --set encoding=cp1252 (Excel's usual one in the West)"


@contextmanager
def as_text_file(stream: IO[bytes], origin: object, encoding: str | None, remedy: str = _REMEDY) -> Iterator[IO[str]]:
    """The stream as its byte-order mark says, or else in `encoding`, or else as UTF-8. Lines end in a line feed."""
    head = stream.read(4)
    stream.seek(0)
    encoding = next((name for name, marks in _MARKS.items() if head.startswith(marks)), encoding or "UTF-8")
    try:
        text = io.TextIOWrapper(stream, encoding)
    except (LookupError, ValueError):
        raise ReplayBenchError(f"unknown encoding {encoding!r}; give one such as cp1252, gbk or shift_jis") from None
    try:
        yield text
    except UnicodeError as error:
        raise ReplayBenchError(f"{origin}: is not {encoding} text{_place(error)}; {remedy}") from None


def _place(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return ""
    return f" near {error.object[max(0, error.start - 20) : error.start + 10]!r}"
