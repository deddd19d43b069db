"""A model's image preprocessing in torch, so that it runs on whole batches and on the model's device."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from replaybench.errors import ReplayBenchError
from replaybench.pretrained.hub import Pretrained
from replaybench.pretrained.loading import image_processor_of, quietly

_CONVNEXT_WARPS_FROM = 384
_TOLERANCE = 0.01  # Of the values' range, on average. Pillow rounds to whole grey levels.


class Preprocessing(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, pretrained: Pretrained, shape: tuple[int, ...]) -> None:
        super().__init__()
        processor = image_processor_of(pretrained)
        with quietly(pretrained, "follow its image preprocessing"):
            self.size, self.crop = _size_and_crop(processor, *shape[1:])
            self.mode = _filter_of(processor).name.lower()
            self.scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
            moments = (processor.image_mean, processor.image_std) if getattr(processor, "do_normalize", 0) else (0, 1)
            for name, values in zip(("mean", "std"), moments, strict=True):
                self.register_buffer(name, torch.tensor(values).float().view(-1, 1, 1), persistent=False)
            if not self._agrees_with(processor, *shape[1:]):
                raise ReplayBenchError(
                    f"{pretrained.name}: its preprocessing does more than resize, crop and normalise; choose another"
                )

    def forward(self, images: Tensor) -> Tensor:
        pixels = (images + 1) / 2 if images.shape[1] == 3 else images.expand(-1, 3, -1, -1)
        # With antialias, torch uses Pillow's filters.
        pixels = functional.interpolate(pixels, self.size, mode=self.mode, antialias=True).clamp(0, 1)
        top, left = ((whole - kept) // 2 for whole, kept in zip(self.size, self.crop, strict=True))
        pixels = pixels[..., top : top + self.crop[0], left : left + self.crop[1]]
        return (pixels * self.scale - self.mean) / self.std

    def _agrees_with(self, processor: Any, height: int, width: int) -> bool:
        blotches = Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8))
        image = blotches.resize((width, height))
        theirs = processor(images=image, return_tensors="pt")["pixel_values"]
        ours = self(torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1)
        return ours.shape == theirs.shape and (ours - theirs).abs().mean() < _TOLERANCE * (ours.max() - ours.min())


class Frame:
    """The middle of what a model resizes images to, in one size for all. `Preprocessing` then only has to crop."""

    def __init__(self, pretrained: Pretrained, width: int | None, height: int | None) -> None:
        """The width and height are those of all the images, or None if they differ."""
        self._processor = processor = image_processor_of(pretrained)
        with quietly(pretrained, "follow its image preprocessing"):
            self._filter, resizes = _filter_of(processor), processor.do_resize
            self.height, self.width = _size_and_crop(processor, 1, 1)[0]
        if width and height and (not resizes or width * height < self.width * self.height):
            self.width, self.height = width, height  # Enlarged, they would only take more room.
        elif not resizes:
            raise ReplayBenchError(
                f"{pretrained.name} has no image size of its own, and these images differ; give one with --image-size"
            )

    def fitted(self, image: Image.Image) -> Image.Image:
        if image.size == (self.width, self.height):
            return image
        height, width = _size_and_crop(self._processor, image.height, image.width)[0]
        left, top = (width - self.width) // 2, (height - self.height) // 2
        right, bottom = left + self.width, top + self.height
        # Resizing only this box spares the memory that all of a long, thin image would take.
        box = (
            left * image.width / width,
            top * image.height / height,
            right * image.width / width,
            bottom * image.height / height,
        )
        return image.resize((self.width, self.height), self._filter, box)


def _filter_of(processor: Any) -> Image.Resampling:
    bilinear = Image.Resampling.BILINEAR
    return bilinear if processor.resample == bilinear else Image.Resampling.BICUBIC


def _size_and_crop(processor: Any, height: int, width: int) -> tuple[tuple[int, int], tuple[int, int]]:
    def with_short_side(side: int) -> tuple[int, int]:
        return side * height // min(height, width), side * width // min(height, width)

    if not processor.do_resize:
        size = height, width
    elif (side := processor.size.get("shortest_edge")) is None:
        size = processor.size["height"], processor.size["width"]
    elif share := getattr(processor, "crop_pct", None):
        return with_short_side(int(side / share)) if side < _CONVNEXT_WARPS_FROM else (side, side), (side, side)
    else:
        size = with_short_side(side)
    crops = getattr(processor, "do_center_crop", False)
    return size, (processor.crop_size["height"], processor.crop_size["width"]) if crops else size
