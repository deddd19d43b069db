"""From what a user passes to `predict` to samples as the run's data set held them. There is a reader for each kind."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image, ImageOps

from replaybench.classifier.inputs import Tokenizer, as_picture, in_padded_batches, listed
from replaybench.data.dataset import TEST
from replaybench.data.formats.images import as_block, decoded, fitted
from replaybench.data.formats.pixels import Level, as_bytes, lies_between
from replaybench.data.formats.table import as_text
from replaybench.data.intake import FeatureColumn, Intake, TableForm
from replaybench.data.progress import with_progress
from replaybench.data.user.labels import as_texts
from replaybench.data.user.listed import image_files
from replaybench.data.user.tables import joined_texts
from replaybench.errors import ReplayBenchError, one_line, shown
from replaybench.pretrained.backbones import recipe_of
from replaybench.pretrained.encoding import Encoder
from replaybench.pretrained.hub import Pretrained
from replaybench.pretrained.loading import token_limit, tokenizer_of
from replaybench.pretrained.preprocessing import Frame
from replaybench.saved.description import Description
from replaybench.saved.rows import features_of, is_table_file, named_columns, table_of
from replaybench.spec import Spec

Step = Callable[[np.ndarray], np.ndarray]
_CHANNEL_COUNTS = (1, 3, 4)


def reader_for(saved: Description, spec: Spec, pretrained: Pretrained | None, device: str) -> "Reader":
    intake = saved.intake
    if intake.kind in ("text", "tokens"):
        assert pretrained is not None
        return TextReader(intake, pretrained, spec.max_tokens, device)
    return ImageReader(intake, pretrained, device) if intake.kind == "images" else Reader(intake)


class Reader:
    """For features and puzzles."""

    def __init__(self, intake: Intake) -> None:
        self._intake, self._form = intake, intake.table or TableForm()

    def samples(self, X: Any) -> Any:
        """A sequence with an entry for each sample, which `mapped` takes."""
        intake, X = self._intake, _with_rows_listed(X)
        if intake.columns:
            return features_of(X, intake.columns, self._form)
        if intake.fields and (values := self._field_of(X)) is not None:
            X = values
        x = _as_array(X)
        x = x[:, None] if x.ndim == 1 and intake.shape == (1,) else x
        if x.dtype.kind not in "biuf" or x.shape[1:] != intake.shape or not len(x):
            wanted, found = ", ".join(map(str, intake.shape)), f"{x.dtype} {x.shape}" if x.ndim else shown(X)
            raise ReplayBenchError(f"X must be an array of numbers shaped (samples, {wanted}), not {found}")
        if intake.kind == "puzzles":
            if x.dtype != np.uint8:
                raise ReplayBenchError(f"puzzles must be uint8 with a white background, not {x.dtype}")
            return x
        with np.errstate(over="ignore"):
            x = x.astype(np.float32)
        if len(bad := np.argwhere(~np.isfinite(x))):
            raise ReplayBenchError(f"X: row {bad[0, 0]}, column {bad[0, 1]} is missing, or not a finite float32")
        return x

    def mapped(self, samples: Any, rows: np.ndarray, step: Step, batch: int) -> np.ndarray:
        """What `step` gives for these of the samples, in their order."""
        starts = with_progress(range(0, len(rows), batch), "Predicting")
        return np.concatenate([step(self._block(samples, rows[start : start + batch])) for start in starts])

    def words(self, tokens: list[int]) -> list[str]:
        raise NotImplementedError

    def _block(self, samples: Any, rows: np.ndarray) -> np.ndarray:
        return samples[rows]

    def _field_of(self, X: Any) -> list[Any] | None:
        """If X has named columns, the cells of the one that holds the samples."""
        if (columns := named_columns(X)) is None:
            return None
        name = self._intake.fields[0]
        if (cells := {str(key): cells for key, cells in columns}.get(name)) is None:
            names = [key for key, _ in columns]
            raise ReplayBenchError(f"X has no column {name!r}, which the model needs, among {shown(names)}")
        return cells.to_pylist() if isinstance(cells, pa.ChunkedArray) else list(cells)


def _with_rows_listed(X: Any) -> Any:
    """A list in place of any iterable that is no array or frame, such as a generator or a Hugging Face data set."""
    is_whole = isinstance(X, str | bytes | Mapping | set) or hasattr(X, "columns") or hasattr(X, "dtype")
    return list(X) if isinstance(X, Iterable) and not is_whole else X


def _as_array(X: Any) -> np.ndarray:
    try:
        x = np.asarray(X.detach().cpu() if hasattr(X, "detach") else X)
        return np.array(x.tolist()) if x.dtype == object else x
    except (ValueError, TypeError) as error:
        raise ReplayBenchError(f"X is not a regular array ({one_line(error)})") from error


class TextReader(Reader):
    def __init__(self, intake: Intake, pretrained: Pretrained, max_tokens: int | None, device: str) -> None:
        super().__init__(intake)
        self._pretrained, self._continues = pretrained, intake.kind == "tokens"
        usual = recipe_of(pretrained).max_tokens if intake.encoder else None
        self._limit = token_limit(pretrained, None if self._continues else max_tokens, usual)
        self._tokenizer = Tokenizer(pretrained, self._limit + self._continues)
        self._encode: Step = Encoder(pretrained, None, device) if intake.encoder else np.asarray

    def samples(self, X: Any) -> list[list[int]]:
        tokens = self._tokenizer.tokens(self._texts(_with_rows_listed(X)))
        # Cutting its end off would make a language model continue another text.
        for row in (row for row, of_text in enumerate(tokens) if len(of_text) > self._limit):
            raise ReplayBenchError(f"X[{row}] has more than the {self._limit:,} tokens that the model takes")
        return tokens

    def mapped(self, samples: Any, rows: np.ndarray, step: Step, batch: int) -> np.ndarray:
        return in_padded_batches([samples[row] for row in rows], lambda tokens: step(self._encode(tokens)), batch)

    def words(self, tokens: list[int]) -> list[str]:
        return [tokenizer_of(self._pretrained).decode([token]) for token in tokens]

    def _texts(self, X: Any) -> list[Any]:
        fields = self._intake.fields
        if fields and (is_table_file(X) or named_columns(X) is not None):
            return joined_texts(*table_of(X, list(map(FeatureColumn, fields)), self._form))
        texts = listed(X)
        # A table's reader composes accents with their letters.
        return [as_text(text) if self._intake.table and isinstance(text, str) else text for text in texts]


class ImageReader(Reader):
    def __init__(self, intake: Intake, pretrained: Pretrained | None, device: str) -> None:
        super().__init__(intake)
        channels, height, width = intake.shape
        self._frame = None
        if pretrained and intake.original_size:
            self._frame = Frame(pretrained, *intake.original_size)
            width, height = self._frame.width, self._frame.height
        self._is_colour, self._size = channels == 3, (width, height)
        shape = channels, height, width
        self._encode: Step = Encoder(pretrained, shape, device) if pretrained and intake.encoder else np.asarray

    def samples(self, X: Any) -> Sequence[Any]:
        X = _with_rows_listed(X)
        if self._intake.fields and (cells := self._field_or_files(X)) is not None:
            return [cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell for cell in cells]
        X = _as_array(X) if hasattr(X, "detach") else X
        if isinstance(X, np.ndarray) and X.ndim == 3 and len(X) and X.shape[1:] == self._size[::-1]:
            if self._is_colour and len(X) in (3, 4):
                raise ReplayBenchError(f"X, shaped {X.shape}, may be one colour image; put a single one in a list")
            return list(X)
        if isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "biuf":
            raise ReplayBenchError(f"X, shaped {X.shape}, is no list of images; put a single one in a list")
        return listed(X)

    def _field_or_files(self, X: Any) -> list[Any] | None:
        """Names in a table's file are looked for beside that file, as in the run."""
        if not is_table_file(X):
            return self._field_of(X)
        if (cells := self._field_of(X)) is not None and not any(isinstance(cell, str) for cell in cells):
            return cells
        table, (place,) = table_of(X, [FeatureColumn(self._intake.fields[0])], self._form)
        names, path = as_texts(table.columns[place], X), Path(os.fspath(X)).expanduser()
        return image_files(path, names, np.full(len(names), TEST), lambda row: table.cell(row, place))

    def _block(self, samples: Any, rows: np.ndarray) -> np.ndarray:
        return self._encode(np.concatenate([as_block(self._image(samples[row], row)) for row in rows.tolist()]))

    def _image(self, sample: Any, row: int) -> Image.Image:
        form = self._intake.pixels
        sample = _as_array(sample) if hasattr(sample, "detach") else sample
        picture = as_picture(sample, row, self._from_array)
        image = decoded(picture, 2 * max(self._size), self._is_colour, form.deep_white)
        if self._frame is None:
            return fitted(image, self._size, form.crops)
        # A frame that kept the size of the run's small images knows how to bring no other size to it.
        keeps_size = self._size == self._intake.original_size
        return ImageOps.fit(image, self._size) if keeps_size and image.size != self._size else self._frame.fitted(image)

    def _from_array(self, pixels: np.ndarray, name: str) -> Image.Image:
        planes = pixels[None] if pixels.ndim == 2 else pixels
        is_first, is_last = (planes.ndim == 3 and planes.shape[axis] in _CHANNEL_COUNTS for axis in (0, -1))
        if pixels.dtype.kind not in "biuf" or not pixels.size or not (is_first or is_last):
            raise ReplayBenchError(
                f"{name} is not an image; give a path, a PIL image, or an array shaped (H, W), (H, W, C) or (C, H, W)"
            )
        if pixels.ndim == 3 and is_last and not (is_first and self._intake.pixels.channels == "first"):
            planes = planes.transpose(2, 0, 1)
        ((planes,),) = as_bytes([planes[None]], *self._levels(planes, name))
        return Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0))

    def _levels(self, planes: np.ndarray, name: str) -> tuple[Level, Level]:
        """Black and white: as in the run's arrays if these are of their type, or else as usual for the type."""
        form, is_float = self._intake.pixels, planes.dtype.kind == "f"
        usual = 1 if planes.dtype.kind in "bf" else 255
        scales: list[tuple[Level, Level]] = [(0, usual)]
        is_like_runs = is_float == form.are_floats and planes.dtype != bool
        if form.levels and is_like_runs and len(form.levels[0]) in (1, len(planes)):
            black, white = (np.reshape(level, (-1, 1, 1)) for level in form.levels)
            # Floats up to 1, or bytes among 16-bit values, would be all but black on the run's scale.
            prefers_usual = (is_float or planes.dtype == np.uint8) and white.min() >= 255 * usual
            scales.insert(int(prefers_usual), (black, white))
        for scale in scales:
            if lies_between(planes, *scale):
                return scale
        ranges = " or ".join(dict.fromkeys(f"{np.min(black):g} to {np.max(white):g}" for black, white in scales))
        raise ReplayBenchError(
            f"{name}: has {planes.dtype} pixels from {planes.min():g} to {planes.max():g}, but those must be {ranges}"
        )
