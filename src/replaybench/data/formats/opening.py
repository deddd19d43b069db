"""Opening data files by what they hold, decoding their text, and naming the ones that are broken."""

import codecs
import gzip
import io
import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from replaybench.data.formats.listing import composed
from replaybench.data.limits import MAX_TABLE_BYTES, check_bytes
from replaybench.errors import ReplayBenchError, one_line

_HTML_STARTS = (b"<!doctype html", b"<html", b"<head", b"<body", b"<?xml")
_BLOCK = 1 << 16
_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\x1a]")

# UTF-32 comes first, since one of its marks starts like UTF-16's.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
_REMEDY = "save it as UTF-8, or name its encoding, as in --set encoding=cp1252 (Excel's usual one in the West)"


@contextmanager
def blaming(origin: object, expected: str) -> Iterator[None]:
    """Decoders raise all kinds of errors on bad bytes. Each becomes one line that names the file."""
    try:
        yield
    except ReplayBenchError:
        raise
    except MemoryError:
        raise ReplayBenchError(f"{origin}: does not fit in this machine's memory") from None
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise ReplayBenchError(f"cannot read {origin}: {error.strerror}") from error
        raise ReplayBenchError(f"{origin}: corrupt, or not {expected} ({one_line(error)})") from error


def refuse_impostor(origin: object, head: bytes) -> None:
    """Refuse what failed downloads and clones leave under a data file's name."""
    if not head:
        raise ReplayBenchError(f"{origin}: the file is empty")
    text = head[:512].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(_HTML_STARTS):
        raise ReplayBenchError(f"{origin}: is an HTML page, not data; its download probably failed")
    if text.startswith(b"version https://git-lfs"):
        raise ReplayBenchError(f"{origin}: is a Git LFS pointer, not data; run `git lfs pull`")


@contextmanager
def open_data(path: Path, expected: str) -> Iterator[IO[bytes]]:
    """The file's content, unpacked if it is gzipped."""
    with blaming(path, expected), path.open("rb") as file:
        head = file.read(512)
        refuse_impostor(path, head)
        file.seek(0)
        yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if head.startswith(b"\x1f\x8b\x08") else file


def read_as_utf8(path: Path, encoding: str | None) -> memoryview:
    """A text file with composed letters and no invisible marks. Every line ends in a line feed."""
    with open_data(path, "text") as stream:
        size = stream.seek(MAX_TABLE_BYTES + 1) if isinstance(stream, gzip.GzipFile) else path.stat().st_size
        check_bytes(path, size, MAX_TABLE_BYTES, "; save it as npz or parquet")
        stream.seek(0)
        # An anonymous map uses memory only where it is written, and frees it at once. Converting to UTF-8 at most
        # triples a text's size.
        content = mmap.mmap(-1, 3 * size + 1)
        with as_text_file(stream, path, encoding) as text:
            while lines := text.read(_BLOCK) + text.readline():
                refuse_binary(path, lines)
                content.write(composed(_INVISIBLE.sub("", lines)).removesuffix("\n").encode() + b"\n")
    return memoryview(content)[: content.tell()]


def refuse_binary(path: Path, text: str) -> None:
    if (place := text.find("\0")) >= 0:
        raise ReplayBenchError(
            f"{path}: holds a zero byte, near {text[max(0, place - 20) : place + 5]!r}; remove it, "
            "or if the file is UTF-16, use --set encoding=utf-16-le"
        )


@contextmanager
def as_text_file(stream: IO[bytes], origin: object, encoding: str | None, remedy: str = _REMEDY) -> Iterator[IO[str]]:
    """Decodes by the byte-order mark, or else by `encoding`, or else as UTF-8. Lines end in a line feed."""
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
