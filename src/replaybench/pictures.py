"""Samples as PNG contact sheets."""

import io

import numpy as np
from PIL import Image


def sheet_png(grid: np.ndarray, gap: int = 0) -> bytes:
    """A PNG of uint8 images shaped (rows, columns, C, H, W). Sixteen channels are drawn as a puzzle's panels."""
    rows, columns, channels, height, width = grid.shape
    if channels == 16:
        grid = np.stack([[_puzzle(panels) for panels in row] for row in grid])[:, :, None]
        height, width = grid.shape[3:]
    grid = np.pad(grid, [(0, 0)] * 3 + [(0, gap)] * 2, constant_values=255)
    pixels = grid.transpose(0, 3, 1, 4, 2).reshape(rows * (height + gap), columns * (width + gap), -1)
    png = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(png, "PNG")
    return png.getvalue()


def _puzzle(panels: np.ndarray) -> np.ndarray:
    """The 3x3 matrix with its last panel blank, above the eight candidates."""
    framed = list(np.pad(panels, [(0, 0), (1, 1), (1, 1)], constant_values=160))
    blank = np.full_like(framed[0], 255)
    margin = np.array_split(blank, 2, axis=1)
    matrix = [np.hstack([margin[0], *[*framed[:8], blank][start : start + 3], margin[1]]) for start in (0, 3, 6)]
    answers = [np.hstack(framed[start : start + 4]) for start in (8, 12)]
    return np.vstack([*matrix, np.full_like(matrix[0][:4], 255), *answers])
