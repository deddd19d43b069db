"""Refusing the read options that are invalid, or that a source cannot use."""

from dataclasses import asdict

from replaybench.data.dataset import ReadOptions
from replaybench.data.limits import MAX_IMAGE_SIZE
from replaybench.errors import ReplayBenchError


def check_values(options: ReadOptions) -> None:
    size = options.image_size
    if size is not None and not (isinstance(size, int) and 1 <= size <= MAX_IMAGE_SIZE):
        raise ReplayBenchError(f"--image-size must be a whole number from 1 to {MAX_IMAGE_SIZE}, not {size!r}")


def allow_only(options: ReadOptions, source: object, *usable: str) -> None:
    """Labelled samples of any kind can be grouped, so `group_column` is checked where they are."""
    usable += ("root",) if source == "target=next-token" else ("root", "group_column")
    for name, value in asdict(options).items():
        if value is not None and name not in usable:
            value = ",".join(value) if isinstance(value, tuple) else str(value).lower() if name == "header" else value
            option = "--image-size" if name == "image_size" else f"--set {name}={value}"
            raise ReplayBenchError(f"{option} does not apply to {source}")
