"""Decoding images of any mode and size into blocks of uint8 (n, C, H, W)."""

import hashlib
import io
import math
import statistics
import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, features

from replaybench.data.cache import check_room
from replaybench.data.formats.opening import blaming, refuse_impostor
from replaybench.data.limits import MAX_IMAGE_PIXELS
from replaybench.data.progress import with_progress
from replaybench.errors import ReplayBenchError

IMAGE_SUFFIXES: tuple[str, ...] = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp",
                                   ".ppm", ".pgm", ".pbm")  # fmt: skip
LARGEST_KEPT_SIDE = 128
DEFAULT_SIDE = 64
RESIZING_ADVICE = "; --image-size chooses another size"
# Pillow knows more formats, but hands some of them (EPS) to outside programs.
_FORMATS: tuple[str, ...] = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
if "avif" in features.get_supported_modules():
    IMAGE_SUFFIXES += (".avif",)
    _FORMATS += ("AVIF",)
_EXIF_ORIENTATION = 0x0112

Picture = Path | tuple[str, bytes | Image.Image]  # A file, or a name for messages with the content.
Pictures = Callable[[], Iterator[Picture]]  # A function, because the pictures are gone through more than once.


@dataclass
class _Survey:
    sizes: list[tuple[int, int]] = field(default_factory=list)
    colour: bool = False
    transparent: int = 0
    deep_peaks: list[int] = field(default_factory=list)  # The brightest value of each 16-bit image.

    @property
    def channels(self) -> int:
        return 3 if self.colour else 1


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


@dataclass(frozen=True)
class FullSize:
    """What is known of some pictures before they are resized."""

    checksum: str
    width: int | None  # Both are None where the sizes differ.
    height: int | None
    colour: bool
    white: int


@dataclass
class Decoding:
    """Blocks of images, squashed to a common size or with `crop` scaled and cut to it. Choices are added to `notes`."""

    pictures: Pictures
    count: int
    side: int | None
    notes: list[str]
    crop: bool = False
    white: int = field(default=65535, init=False)  # In 16-bit images. It is known once decoding has begun.

    def __iter__(self) -> Iterator[np.ndarray]:
        survey, checked_channels = _Survey(), 0
        for picture in with_progress(self.pictures(), "Checking images", self.count):
            with _opened(picture) as image:
                _add_to_survey(survey, image)
            if self.side and survey.channels > checked_channels:
                # Refuse early, since surveying a large folder takes minutes.
                checked_channels = survey.channels
                check_room(self.count * survey.channels * self.side**2)
        size = (self.side, self.side) if self.side else _default_size(survey.sizes, self.notes)
        self.white = _white_level(survey, self.notes)
        if survey.transparent:
            self.notes.append(f"{survey.transparent:,} images with an alpha channel were laid on white")
        for picture in with_progress(self.pictures(), "Decoding images", self.count):
            yield as_block(fitted(decoded(picture, 2 * max(size), survey.colour, self.white), size, self.crop))

    def full_size(self) -> FullSize:
        survey, digest = _Survey(), hashlib.sha256()
        for picture in with_progress(self.pictures(), "Checking images", self.count):
            with _opened(picture) as image:
                _add_to_survey(survey, image)
                digest.update(content_digest(picture if isinstance(picture, Path) else picture[1]))
        width, height = survey.sizes[0] if len(set(survey.sizes)) == 1 else (None, None)
        return FullSize(digest.hexdigest(), width, height, survey.colour, _white_level(survey, []))

    def images(self, rows: Container[int], found: FullSize, least_side: int) -> Iterator[Image.Image]:
        for row, picture in enumerate(self.pictures()):
            if row in rows:
                yield decoded(picture, least_side, found.colour, found.white)


def decode_files(paths: Sequence[Path], side: int | None, notes: list[str], crop: bool = False) -> Decoding:
    return Decoding(lambda: iter(paths), len(paths), side, notes, crop)


def content_digest(content: Path | bytes | Image.Image) -> bytes:
    if isinstance(content, Image.Image):
        described = (content.mode, content.size, content.getpalette(), content.info.get("transparency"))
        content = repr((described, dict(content.getexif()))).encode() + content.tobytes()
    return hashlib.sha256(content.read_bytes() if isinstance(content, Path) else content).digest()


def resized(images: np.ndarray, side: int | None, crop: bool = False) -> Iterator[np.ndarray]:
    """Blocks of uint8 images (N, C, H, W), resized if a side is given."""
    if side is None or images.shape[2:] == (side, side):
        step = max(1, (1 << 24) // math.prod(images.shape[1:]))
        yield from (images[start : start + step] for start in range(0, len(images), step))
        return
    for planes in with_progress(images, "Resizing images", len(images)):
        image = Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0))
        yield as_block(fitted(image, (side, side), crop))


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    name, content = (picture, picture) if isinstance(picture, Path) else picture
    with blaming(name, "an image"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow warns of odd metadata, and of sizes that are refused below.
        if isinstance(content, Image.Image):
            yield content
            return
        with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as stream:
            refuse_impostor(name, stream.read(512))
            too_large = ReplayBenchError(f"{name}: has more than the limit of {MAX_IMAGE_PIXELS:,} pixels")
            try:
                image = Image.open(stream, formats=_FORMATS)
            except Image.UnidentifiedImageError:
                raise ReplayBenchError(f"{name}: corrupt, or not an image ({', '.join(_FORMATS)})") from None
            except Image.DecompressionBombError:
                raise too_large from None
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise too_large
            yield image


def decoded(picture: Picture, least_side: int, colour: bool, white: int) -> Image.Image:
    """The picture turned upright, with eight bits and without transparency."""
    with _opened(picture) as image:
        image.draft(None, (least_side, least_side))  # Large JPEGs decode much faster at a fraction of their size.
        return _eight_bit(ImageOps.exif_transpose(image) or image, white).convert("RGB" if colour else "L")


def _add_to_survey(survey: _Survey, image: Image.Image) -> None:
    # The base class reads only the header. PNG's override decodes every pixel to look for metadata after them.
    turned = Image.Image.getexif(image).get(_EXIF_ORIENTATION) in (5, 6, 7, 8) and image.format != "TIFF"
    survey.sizes.append((image.height, image.width) if turned else image.size)
    survey.transparent += image.has_transparency_data
    if image.mode.startswith("I"):
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 65535:
            raise ValueError("its values do not fit 16 bits")
        survey.deep_peaks.append(int(values.max()))
    elif image.mode in ("P", "PA"):
        survey.colour = survey.colour or bool(np.ptp(np.asarray(image.convert("RGBA"))[..., :3], axis=2).any())
    elif image.mode not in ("1", "L", "LA", "F"):
        survey.colour = True


def _default_size(sizes: list[tuple[int, int]], notes: list[str]) -> tuple[int, int]:
    distinct = set(sizes)
    if len(distinct) == 1 and max(sizes[0]) <= LARGEST_KEPT_SIDE:
        return sizes[0]
    side = min(DEFAULT_SIDE, round(statistics.median(math.sqrt(width * height) for width, height in sizes)))
    found = f"{len(distinct):,} different sizes" if len(distinct) > 1 else "{}x{} pixels".format(*sizes[0])
    notes.append(f"images of {found} were resized to {side}x{side}{RESIZING_ADVICE}")
    return side, side


def _white_level(survey: _Survey, notes: list[str]) -> int:
    """The value that becomes white. Cameras store 10 or 12 bits in 16-bit files, so 65535 would be far too dark."""
    if not survey.deep_peaks:
        return 65535
    all_deep = len(survey.deep_peaks) == len(survey.sizes)
    white = max(255, 2 ** max(survey.deep_peaks).bit_length() - 1) if all_deep else 65535
    notes.append(f"{len(survey.deep_peaks):,} 16-bit images were scaled to 8 bits, with {white} as white")
    return white


def _eight_bit(image: Image.Image, white: int) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image) / (1 if image.mode == "F" else white)
        if not (values.min() >= 0 and values.max() <= 1):
            of_floats = "its floating-point values are not between 0 and 1"
            raise ValueError(of_floats if image.mode == "F" else f"it is brighter than {white}, which is white here")
        return Image.fromarray(np.rint(values * 255).astype(np.uint8))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        if np.asarray(on_white).min() == 255 and np.ptp(np.asarray(image)[..., 3]):
            # A white shape would vanish on white.
            return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
        return on_white
    return image


def fitted(image: Image.Image, size: tuple[int, int], crop: bool) -> Image.Image:
    if image.size == size:
        return image
    bilinear = Image.Resampling.BILINEAR
    return ImageOps.fit(image, size, bilinear) if crop else image.resize(size, bilinear)


def as_block(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)[None]
