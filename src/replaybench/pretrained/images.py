"""A data set's images at a pretrained model's own size, decoded from their originals."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from replaybench.data.cache import Store, cached, within_room
from replaybench.data.dataset import Dataset
from replaybench.data.formats.images import RESIZING_ADVICE, as_block
from replaybench.data.originals import Originals
from replaybench.data.progress import with_progress
from replaybench.pretrained.hub import Pretrained
from replaybench.pretrained.loading import refuse_other_input
from replaybench.pretrained.preprocessing import Frame

_VERSION = 1


class FramedImages:
    """Stands in for the small copies that a data set holds. Its labels, parts and groups stay as they are."""

    def __init__(self, originals: Originals, pretrained: Pretrained) -> None:
        assert originals.full_size
        self._originals, self._full_size, self._pretrained = originals, originals.full_size, pretrained
        dataset = originals.dataset
        described = repr((_VERSION, dataset.checksum, self._full_size.checksum, pretrained.revision))
        self.checksum = hashlib.sha256(described.encode()).hexdigest()
        self.source_notes = tuple(note for note in dataset.notes if not note.endswith(RESIZING_ADVICE))

    @cached_property
    def _frame(self) -> Frame:
        refuse_other_input(self._pretrained, "images")
        return Frame(self._pretrained, self._full_size.width, self._full_size.height)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._originals.dataset.x.shape[1], self._frame.height, self._frame.width

    def blocks(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """An array of shape (1, C, H, W) for each row. The rows must ascend."""
        images = self._originals.images(rows, 2 * max(self._frame.width, self._frame.height))
        return (as_block(self._frame.fitted(image)) for image in images)

    def stored(self) -> Dataset:
        """Fine-tuning draws an image many times, so each is kept, though only as large as the model takes it."""
        source = self._originals.dataset

        def build(store: Store) -> Dataset:
            count = len(source.y)
            x = store(within_room(with_progress(self.blocks(np.arange(count)), "Decoding images", count), count))
            notes = (f"the images are read at {x.shape[3]}x{x.shape[2]} for the model",)
            return replace(source, x=x, notes=notes, checksum="")

        dataset = cached(("framed", source.name, self.checksum), [], build)
        return replace(dataset, notes=self.source_notes + dataset.notes)
