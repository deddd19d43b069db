"""Finding a data set's original images again, since the cache may hold only small copies."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from replaybench.data.dataset import Dataset, ReadOptions
from replaybench.data.formats.images import Decoding, FullSize
from replaybench.data.reading import Reading
from replaybench.data.sources import DATA_SETS
from replaybench.errors import ReplayBenchError
from replaybench.files import write_atomically


class Originals(ExitStack):
    """The images behind a data set that was loaded from this source. The source is opened only when needed."""

    def __init__(self, dataset: Dataset, source: object, options: ReadOptions) -> None:
        super().__init__()
        self.dataset, self._source, self._options = dataset, source, options

    @cached_property
    def full_size(self) -> FullSize | None:
        """None if the data set holds its images as they are, or at the size that the user chose."""
        if self._options.image_size or self.dataset.folder is None:
            return None
        # This is kept in the data set's cache entry, so that it is deleted when the source changes.
        path = self.dataset.folder / "originals.json"
        if not path.exists():
            blocks = self._reading and self._reading.blocks
            write_atomically(path, json.dumps(asdict(blocks.full_size()) if isinstance(blocks, Decoding) else None))
        if (stored := json.loads(path.read_bytes())) is None:
            return None
        found = FullSize(**stored)
        return None if (found.height, found.width) == self.dataset.x.shape[2:] else found

    def images(self, rows: np.ndarray, least_side: int) -> Iterator[Image.Image]:
        """The images of these rows, which must ascend. A JPEG may be decoded smaller, but not below `least_side`."""
        assert self.full_size and self._reading and isinstance(self._reading.blocks, Decoding)
        return self._reading.blocks.images(set(rows.tolist()), self.full_size, least_side)

    @cached_property
    def _reading(self) -> Reading | None:
        reading = self._read_again()
        if reading is not None and len(reading.y) != len(self.dataset.y):
            raise ReplayBenchError(f"{self.dataset.name}: changed during the command; repeat it")
        return reading

    def _read_again(self) -> Reading | None:
        """Readers are imported on use, since some of them load Arrow."""
        source, options = self._source, self._options
        if not isinstance(source, str | os.PathLike):
            from replaybench.data.user.python import read_python_data

            return read_python_data(source, options)
        if source == "miniimagenet":
            from replaybench.data.named.miniimagenet import read_miniimagenet

            return read_miniimagenet(options)
        if source == "openloris":
            from replaybench.data.named.openloris import read_openloris

            return read_openloris(options)
        if source in DATA_SETS:  # The cache holds the other named sets at full size.
            return None
        from replaybench.data.user.paths import opened_path

        return self.enter_context(opened_path(Path(os.path.expanduser(source)), options))  # noqa: PTH111
