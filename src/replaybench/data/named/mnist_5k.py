"""The 5,000 digits that ship inside the package. mnist-5k.txt has their credit and layout.

The first 400 of each digit are for training, and the last 100 for testing.
"""

import lzma
from pathlib import Path

import numpy as np

from replaybench.data.dataset import Dataset, ReadOptions
from replaybench.data.formats.images import resized
from replaybench.data.formats.opening import blaming
from replaybench.data.parts import split_by_group
from replaybench.data.reading import Reading, cached_reading

_FILE = Path(__file__).with_name("mnist-5k.xz")


def load_mnist_5k(options: ReadOptions) -> Dataset:
    def read() -> Reading:
        with blaming(_FILE, "the packaged digits"):
            images = np.frombuffer(lzma.decompress(_FILE.read_bytes()), np.uint8).reshape(5000, 1, 28, 28)
        y = np.repeat(np.arange(10), 500)
        part = split_by_group(y, shuffle=False)
        return Reading(_FILE, resized(images, options.image_size), y, tuple("0123456789"), part)

    return cached_reading("mnist-5k", _FILE, options, [_FILE], read)
