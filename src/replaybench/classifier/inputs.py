"""From the texts or images that a user passes to their features. No sample's features depend on the others."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from replaybench.data.formats.images import Decoding, Picture, as_block
from replaybench.data.limits import MAX_IMAGE_PIXELS
from replaybench.data.progress import with_progress
from replaybench.errors import ReplayBenchError, shown
from replaybench.pretrained.backbones import recipe_of
from replaybench.pretrained.encoding import Encoder
from replaybench.pretrained.hub import Pretrained
from replaybench.pretrained.loading import quietly, refuse_other_input, takes_images, token_limit, tokenizer_of
from replaybench.pretrained.preprocessing import Frame

_BATCH = 32


def listed(samples: Any) -> list[Any]:
    """From a list, an array, a pandas column or a table of one column."""
    shape: tuple[int, ...] = getattr(samples, "shape", ())
    is_one = isinstance(samples, str | bytes | os.PathLike | Image.Image) or shape[2:] in ((1,), (3,), (4,))
    if is_one or isinstance(samples, Mapping | set) or not isinstance(samples, Iterable):
        raise ReplayBenchError(
            f"X must be a list of samples, not one {type(samples).__name__}; put a single one in a list"
        )
    if len(shape) == 2:
        if shape[1] != 1:
            raise ReplayBenchError(
                f"X is a table of {shape[1]} columns, but an encoder takes a list of texts or images; "
                "give one column, or leave out the encoder if these are features"
            )
        samples = np.asarray(samples)[:, 0]
    if not (rows := list(samples)):
        raise ReplayBenchError("X holds no samples")
    return rows


@lru_cache(maxsize=2)
def reader_of(pretrained: Pretrained, device: str) -> "TextReader | ImageReader":
    """Classifiers share the loaded network, so that clones and pickles of them stay small."""
    return ImageReader(pretrained, device) if takes_images(pretrained) else TextReader(pretrained, device)


class TextReader:
    def __init__(self, pretrained: Pretrained, device: str) -> None:
        refuse_other_input(pretrained, "text")
        self._tokenizer = Tokenizer(pretrained, token_limit(pretrained, None, recipe_of(pretrained).max_tokens))
        self._encoder = Encoder(pretrained, None, device)

    def features(self, texts: list[Any], is_learning: bool) -> np.ndarray:
        return in_padded_batches(self._tokenizer.tokens(texts, is_learning), self._encoder, _BATCH)


class Tokenizer:
    """It cuts each text to `limit` tokens."""

    def __init__(self, pretrained: Pretrained, limit: int) -> None:
        self._pretrained, self._lowers_case = pretrained, recipe_of(pretrained).lowers_case
        self._tokenizer, self._limit = tokenizer_of(pretrained), limit

    def tokens(self, texts: list[Any], is_learning: bool = False) -> list[list[int]]:
        for row, text in enumerate(texts):
            if not isinstance(text, str):
                raise ReplayBenchError(f"{self._pretrained.name} takes texts, but X[{row}] is {shown(text)}")
        texts = [text.strip().lower() if self._lowers_case else text.strip() for text in texts]
        with quietly(self._pretrained, "tokenize the texts"):
            tokens = self._tokenizer(texts, truncation=True, max_length=self._limit)["input_ids"]
        tokens = [row or [self._tokenizer.eos_token_id or 0] for row in tokens]  # An empty row would have no mean.
        if is_learning:
            self._refuse_unreadable(texts, tokens)
        return tokens

    def _refuse_unreadable(self, texts: list[str], tokens: list[list[int]]) -> None:
        """Texts that all look alike to the encoder would give a classifier that guesses."""
        name, markers = self._pretrained.name, self._tokenizer.num_special_tokens_to_add()
        unknown = sum(row.count(self._tokenizer.unk_token_id) > (len(row) - markers) / 2 for row in tokens)
        if unknown > len(texts) / 2:
            raise ReplayBenchError(
                f"{name} does not know most of the letters in {unknown:,} of these {len(texts):,} texts; "
                "choose an encoder for their language"
            )
        cut = {text: tuple(row) for text, row in zip(texts, tokens, strict=True) if len(row) == self._limit}
        if len(cut) - len(set(cut.values())) > len(texts) / 2:
            raise ReplayBenchError(
                f"{name} reads only the first {self._limit:,} tokens, in which most of these texts are equal; "
                "remove the beginning that they share"
            )


def in_padded_batches(tokens: list[list[int]], through: Callable[[np.ndarray], np.ndarray], size: int) -> np.ndarray:
    """Texts of like length go `through` together, since a batch is padded to its longest."""
    order = np.argsort([len(row) for row in tokens], kind="stable")
    starts = with_progress(range(0, len(order), size), "Encoding texts")
    batches = (_padded([tokens[row] for row in order[start : start + size]]) for start in starts)
    return np.concatenate([through(batch) for batch in batches])[np.argsort(order)]


def _padded(rows: list[list[int]]) -> np.ndarray:
    width = max(map(len, rows))
    return np.array([row + [-1] * (width - len(row)) for row in rows])


class ImageReader:
    def __init__(self, pretrained: Pretrained, device: str) -> None:
        self._frame = Frame(pretrained, None, None)
        self._encoder = Encoder(pretrained, (3, self._frame.height, self._frame.width), device)

    def features(self, images: list[Any], is_learning: bool) -> np.ndarray:
        pictures = (as_picture(image, row, _from_array) for row, image in enumerate(images))
        blocks = (as_block(self._frame.fitted(_decoded(picture))) for picture in pictures)
        starts = with_progress(range(0, len(images), _BATCH), "Encoding images")
        return np.concatenate([self._encoder(np.concatenate(list(islice(blocks, _BATCH)))) for _ in starts])


def as_picture(image: Any, row: int, from_array: Callable[[np.ndarray, str], Image.Image]) -> Picture:
    name = f"X[{row}]"
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser()
    if isinstance(image, bytes | Image.Image):
        return name, image
    return name, from_array(np.asarray(image), name)


def _from_array(pixels: np.ndarray, name: str) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4) and len(pixels) in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (3,), (4,)) or not pixels.size:
        raise ReplayBenchError(
            f"{name} is not an image; give a path, a PIL image, or an array shaped (H, W), (H, W, C) or (C, H, W)"
        )
    white = {"b": 1, "f": 1, "i": 255, "u": 255}.get(pixels.dtype.kind)
    if white is None or not (pixels.min() >= 0 and pixels.max() <= white):
        raise ReplayBenchError(f"{name}: pixels must be whole numbers from 0 to 255, or floats from 0 to 1")
    return Image.fromarray(np.rint(pixels * (255 / white)).astype(np.uint8))


def _decoded(picture: Picture) -> Image.Image:
    """At full size, so that a file gives the same features as a PIL image or an array of it."""
    decoding = Decoding(lambda: iter([picture]), count=1, side=None, notes=[])
    (image,) = decoding.images([0], decoding.full_size(), MAX_IMAGE_PIXELS)
    return image.convert("RGB")
