"""What defaults and presets need to know about a data set."""

from typing import Any

from replaybench.data.dataset import Dataset


def is_small_and_grey(dataset: Dataset) -> bool:
    return dataset.kind == "images" and dataset.x.shape[1] == 1 and max(dataset.x.shape[2:]) <= 32


def usual_augmentation(dataset: Dataset) -> dict[str, Any]:
    """A mirrored digit is another digit, so small grey images are only shifted."""
    if dataset.kind != "images" or min(dataset.x.shape[2:]) < 16:
        return {}
    return {"crop": 1} if is_small_and_grey(dataset) else {"crop": min(dataset.x.shape[2:]) // 8, "flip": True}
