"""A model's image preprocessing in torch.

The hub's own processor works on one picture at a time in the host's memory. Fine-tuning needs it for whole batches that
are already augmented and on the model's device, so its steps are repeated here, and checked against it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from replaybench.errors import ReplayBenchError
from replaybench.pretrained.hub import Pretrained
from replaybench.pretrained.loading import image_processor_of, is_from_timm, quietly

_CONVNEXT_WARPS_FROM = 384
_TOLERANCE = 0.01  # The mean difference, as a share of the values' range. Pillow rounds to whole grey levels.

Size = tuple[int, int]  # Height and width.


@dataclass(frozen=True)
class _Steps:
    """Resize, take the middle, and normalise."""

    resize: Size | int | None  # One number is the short side, and the aspect ratio is then kept.
    crop: Size | None
    is_bilinear: bool  # Otherwise it is bicubic.
    scale: float  # The value of white, before the mean is subtracted.
    mean: Any
    std: Any
    rounds_margins: bool = False  # torchvision rounds half of an odd margin, and transformers rounds it down.

    def resized(self, height: int, width: int) -> Size:
        if isinstance(self.resize, int):
            return self.resize * height // min(height, width), self.resize * width // min(height, width)
        return self.resize or (height, width)


def _steps_of(pretrained: Pretrained) -> _Steps:
    processor = image_processor_of(pretrained)
    with quietly(pretrained, "follow its image preprocessing"):
        return _timm_steps(processor.data_config) if is_from_timm(pretrained) else _transformers_steps(processor)


def _timm_steps(stated: dict[str, Any]) -> _Steps:
    _, height, width = stated["input_size"]
    size = int(height / stated["crop_pct"]), int(width / stated["crop_pct"])
    return _Steps(
        resize=size if stated["crop_mode"] == "squash" else min(size),
        crop=(height, width),
        is_bilinear=stated["interpolation"] == "bilinear",
        scale=1,
        mean=stated["mean"],
        std=stated["std"],
        rounds_margins=True,
    )


def _transformers_steps(processor: Any) -> _Steps:
    resize: Size | int | None
    crops = getattr(processor, "do_center_crop", False)
    crop = (processor.crop_size["height"], processor.crop_size["width"]) if crops else None
    if not processor.do_resize:
        resize = None
    elif (side := processor.size.get("shortest_edge")) is None:
        resize = processor.size["height"], processor.size["width"]
    elif share := getattr(processor, "crop_pct", None):
        resize, crop = int(side / share) if side < _CONVNEXT_WARPS_FROM else (side, side), (side, side)
    else:
        resize = side
    normalises = getattr(processor, "do_normalize", False)
    return _Steps(
        resize=resize,
        crop=crop,
        is_bilinear=processor.resample == Image.Resampling.BILINEAR,
        scale=255 * (processor.rescale_factor if processor.do_rescale else 1),
        mean=processor.image_mean if normalises else 0,
        std=processor.image_std if normalises else 1,
    )


class Preprocessing(nn.Module):
    """For images of one shape (C, H, W), colour in [-1, 1] and grey in [0, 1]."""

    mean: Tensor
    std: Tensor

    def __init__(self, pretrained: Pretrained, shape: tuple[int, ...]) -> None:
        super().__init__()
        steps = _steps_of(pretrained)
        self.size = steps.resized(*shape[1:])
        self.crop, self.scale = steps.crop or self.size, steps.scale
        self.mode = "bilinear" if steps.is_bilinear else "bicubic"
        margins = ((whole - kept) / 2 for whole, kept in zip(self.size, self.crop, strict=True))
        self.top, self.left = (round(margin) if steps.rounds_margins else int(margin) for margin in margins)
        with quietly(pretrained, "follow its image preprocessing"):
            for name, values in (("mean", steps.mean), ("std", steps.std)):
                self.register_buffer(name, torch.tensor(values).float().view(-1, 1, 1), persistent=False)
            if not self._agrees_with(image_processor_of(pretrained), *shape[1:]):
                raise ReplayBenchError(
                    f"{pretrained.name}: its preprocessing does more than resize, crop and normalise; choose another"
                )

    def forward(self, images: Tensor) -> Tensor:
        pixels = (images + 1) / 2 if images.shape[1] == 3 else images.expand(-1, 3, -1, -1)
        # With antialias, torch uses Pillow's filters.
        pixels = functional.interpolate(pixels, self.size, mode=self.mode, antialias=True).clamp(0, 1)
        pixels = pixels[..., self.top : self.top + self.crop[0], self.left : self.left + self.crop[1]]
        return (pixels * self.scale - self.mean) / self.std

    def _agrees_with(self, processor: Any, height: int, width: int) -> bool:
        blotches = Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8))
        image = blotches.resize((width, height))
        theirs = processor(images=image, return_tensors="pt")["pixel_values"]
        ours = self(torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1)
        return ours.shape == theirs.shape and (ours - theirs).abs().mean() < _TOLERANCE * (ours.max() - ours.min())


class Frame:
    """Brings images of any size to one size: resized as the model does it, and cut to the middle."""

    def __init__(self, pretrained: Pretrained, width: int | None, height: int | None) -> None:
        """The width and height are those of all the images, or None if they differ."""
        self._steps = _steps_of(pretrained)
        self.height, self.width = self._steps.resized(1, 1)
        resizes = self._steps.resize is not None
        if width and height and (not resizes or width * height < self.width * self.height):
            self.width, self.height = width, height  # Enlarged, they would only take more room.
        elif not resizes:
            raise ReplayBenchError(
                f"{pretrained.name} has no image size of its own, and these images differ; give one with --image-size"
            )

    def fitted(self, image: Image.Image) -> Image.Image:
        if image.size == (self.width, self.height):
            return image
        height, width = self._steps.resized(image.height, image.width)
        left, top = (width - self.width) // 2, (height - self.height) // 2
        right, bottom = left + self.width, top + self.height
        # Resizing only this box spares the memory that all of a long, thin image would take.
        box = (
            left * image.width / width,
            top * image.height / height,
            right * image.width / width,
            bottom * image.height / height,
        )
        resampling = Image.Resampling.BILINEAR if self._steps.is_bilinear else Image.Resampling.BICUBIC
        return image.resize((self.width, self.height), resampling, box)
