"""A Dataset is copied once, so its items must be the same whenever they are read."""

import numpy as np
import pytest
import torch
from data.builders import noise, read, refusal
from PIL import Image, ImageOps

X, Y = noise(300, 4, 4), np.arange(300) % 2


class Transformed:
    def __init__(self, transform, count=300):
        self.transform, self.count, self.rng = transform, count, np.random.default_rng(0)

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return self.transform(X[row], Y[row], self.rng)


RANDOM = {
    "noise": lambda x, y, rng: (torch.from_numpy(x + rng.normal(size=x.shape)).flatten(), y),
    "rare flip": lambda x, y, rng: (x[::-1] if rng.random() < 0.05 else x, y),
    "mirrored image": lambda x, y, rng: (ImageOps.mirror(Image.fromarray(x)) if rng.random() < 0.5 else x, y),
    "dropped word": lambda x, y, rng: ({"text": " ".join(map(str, rng.choice(x.ravel(), 9))), "label": y}),
    "noisy label": lambda x, y, rng: (x, y if rng.random() < 0.9 else 1 - y),
}


@pytest.mark.parametrize("count", [6, 300])
@pytest.mark.parametrize("name", RANDOM)
def test_random_items_are_refused(name, count):
    message = refusal(Transformed(RANDOM[name], count))
    assert "differs each time it is read" in message and "crop, flip" in message


def test_the_part_with_random_items_is_named():
    assert "(test)" in refusal({"train": (X, Y), "test": Transformed(RANDOM["noise"])})


def test_a_fixed_transform_is_applied():
    dataset = read(Transformed(lambda x, y, rng: (ImageOps.mirror(Image.fromarray(x)), y)))
    assert np.array_equal(dataset.x[:, 0], X[:, :, ::-1])
