"""Converting image arrays of any layout and type to uint8 (N, C, H, W), or refusing where that needs a guess."""

from collections.abc import Iterator

import numpy as np

from replaybench.errors import ReplayBenchError

_CHANNEL_COUNTS = (1, 3, 4)
_ROUNDING = 1e-3  # Resizing floats overshoots their range a little.
_BLOCK_VALUES = 1 << 21

Level = float | np.ndarray  # One for all channels, or shaped (C, 1, 1).


def channels_first(images: np.ndarray, channels: str | None, origin: object) -> np.ndarray:
    if images.ndim == 3:
        return images[:, None]
    fitting = [name for name, axis in (("first", 1), ("last", 3)) if images.shape[axis] in _CHANNEL_COUNTS]
    if not fitting or (channels and channels not in fitting):
        place = f"{channels} (--set channels={channels})" if channels else "first or last"
        raise ReplayBenchError(f"{origin}: images of shape {images.shape[1:]} do not have 1, 3 or 4 channels {place}")
    if not channels and len(fitting) == 2:
        raise ReplayBenchError(
            f"{origin}: images of shape {images.shape[1:]} may have their channels first or last; "
            "say which with --set channels=first|last"
        )
    return images if (channels or fitting[0]) == "first" else images.transpose(0, 3, 1, 2)


def levels_of(parts: list[np.ndarray], origin: object, notes: list[str]) -> tuple[Level, Level]:
    """The values of black and of white in the channels-first `parts`, which must all be on one scale."""
    if len({part.dtype.kind == "f" for part in parts}) > 1 or len({_is_unit(part) for part in parts}) > 1:
        found = ", ".join(f"{part.dtype} up to {part.max():g}" for part in parts)
        raise ReplayBenchError(f"{origin}: the images of its parts are on different scales ({found})")
    black, white = _black_and_white(parts, origin, notes)
    if parts[0].shape[1] == 4:
        _check_alpha(parts, black, white, origin)
        notes.append("the fourth channel was taken as alpha, and the images were laid on white")
    return black, white


def as_bytes(parts: list[np.ndarray], black: Level, white: Level) -> Iterator[np.ndarray]:
    for block in _blocks(parts):
        if block.dtype != np.uint8 or block.shape[1] == 4 or np.any(white != 255):
            values = np.clip((block.astype(np.float64) - black) / (white - black), 0, 1)
            if block.shape[1] == 4:
                values = _laid_on_white(values[:, :3], values[:, 3:])
            block = np.rint(values * 255).astype(np.uint8)
        yield block


def lies_between(values: np.ndarray, black: Level, white: Level) -> bool:
    shares = (values.astype(np.float64) - black) / (white - black)
    return bool(shares.min() >= -_ROUNDING and shares.max() <= 1 + _ROUNDING)


def _check_alpha(parts: list[np.ndarray], black: Level, white: Level, origin: object) -> None:
    """Refuses a fourth channel that is not transparency.

    Transparency is mostly fully opaque or clear. Infrared and depth lie in between, and padding is never opaque.
    """
    opaque = clear = count = 0
    for block in _blocks(parts):
        alpha = ((block.astype(np.float64) - black) / (white - black))[:, 3]
        opaque += int(np.sum(alpha > 0.999))
        clear += int(np.sum(alpha < 0.001))
        count += alpha.size
    if not opaque or 2 * (opaque + clear) < count:
        raise ReplayBenchError(
            f"{origin}: the fourth channel of its images does not look like transparency; give three channels, "
            "or PIL images if it is, or flatten the samples to use all four as features"
        )


def _laid_on_white(colours: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Lays the images on white, except for a white shape, which would vanish and is laid on black."""
    on_black = colours * alpha
    on_white = on_black + 1 - alpha
    vanishes = (on_white > 0.998).all(axis=(1, 2, 3)) & (np.ptp(alpha, axis=(1, 2, 3)) > 0)
    return np.where(vanishes[:, None, None, None], on_black, on_white)


def _is_unit(part: np.ndarray) -> bool:
    """Whether these are floats on a scale around 1, rather than from 0 to 255."""
    return part.dtype.kind == "f" and bool(part.max() < 16)


def _blocks(parts: list[np.ndarray]) -> Iterator[np.ndarray]:
    step = max(1, _BLOCK_VALUES // parts[0][0].size)
    return (part[start : start + step] for part in parts for start in range(0, len(part), step))


def _black_and_white(parts: list[np.ndarray], origin: object, notes: list[str]) -> tuple[Level, Level]:
    lows = np.min([part.min(axis=(0, 2, 3)) for part in parts], axis=0).astype(np.float64)[:, None, None]
    highs = np.max([part.max(axis=(0, 2, 3)) for part in parts], axis=0).astype(np.float64)[:, None, None]
    low, high, dtype = lows.min(), highs.max(), parts[0].dtype
    if known := _usual_range(parts, low, high):
        if known != (0, 255):
            notes.append(f"{dtype} pixel values were scaled from {known[0]}..{known[1]} to 0..255")
        return known
    if dtype.kind == "f" and (highs > lows).all() and _has_whole_steps(parts, lows, (highs - lows) / 255):
        notes.append("the images were normalised; that was undone, since each channel spans exactly 256 even levels")
        return lows, highs
    raise ReplayBenchError(
        f"{origin}: {dtype} pixel values run from {low:g} to {high:g}, so black and white are unknown; "
        "give uint8, or floats from 0 to 1 (leave out Normalize), or flatten the samples to use them as features"
    )


def _usual_range(parts: list[np.ndarray], low: float, high: float) -> tuple[int, int] | None:
    is_float = parts[0].dtype.kind == "f"
    if low < -_ROUNDING:
        return (-1, 1) if is_float and abs(low + 1) <= _ROUNDING and 0.5 < high <= 1 + _ROUNDING else None
    if high <= 1 + _ROUNDING:
        return 0, 1
    if high <= 255 + _ROUNDING:
        return (0, 255) if not is_float or high >= 128 or _has_whole_steps(parts, 0, 1) else None
    # Values that peak lower may have 10, 12 or 14 bits, so their white is unknown.
    return (0, 65535) if not is_float and 2**14 <= high < 2**16 else None


def _has_whole_steps(parts: list[np.ndarray], start: float | np.ndarray, step: float | np.ndarray) -> bool:
    for block in _blocks(parts):
        steps = (block.astype(np.float64) - start) / step
        if np.abs(steps - np.rint(steps)).max() > 0.01:
            return False
    return True
