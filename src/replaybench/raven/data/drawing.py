"""From symbols to pixels. Each distinct object is drawn once and then copied."""

from functools import cache

import numpy as np
from PIL import Image

from replaybench.raven.data.configurations import ANGLES, CORNERS, GREYS, PANEL_SIDE, SIZES
from replaybench.raven.data.problems import Problem

_HALF_OUTLINE = 1.25  # Three pixels across a level edge and about two across a slanted one, as in the published files.
_MARGIN = 2
_MIDDLE = PANEL_SIDE // 2


def draw_problem(problem: Problem) -> np.ndarray:
    """The panels as uint8 (n, 160, 160) on white."""
    image = np.full((len(problem.panels), PANEL_SIDE, PANEL_SIDE), 255, np.uint8)
    if problem.configuration.structure == "Left_Right":
        image[:, :, _MIDDLE] = 0
    if problem.configuration.structure == "Up_Down":
        image[:, _MIDDLE, :] = 0
    for canvas, panel in zip(image, problem.panels, strict=True):
        for component, shapes in zip(problem.configuration.components, panel, strict=True):
            for shape in shapes:
                radius = int(SIZES[shape.size] * component.side * _MIDDLE)
                sprite = _sprite(CORNERS[shape.type], radius, ANGLES[shape.angle], GREYS[shape.color])
                top, left = (int(centre * PANEL_SIDE) - radius - _MARGIN for centre in component.centres[shape.slot])
                window = canvas[top : top + len(sprite), left : left + len(sprite)]
                np.minimum(window, sprite, out=window)
    return image


@cache  # The grammar has fewer than 9,000 sprites, about 45 MB.
def _sprite(corners: int, radius: int, angle: int, grey: int) -> np.ndarray:
    inside, covered = _masks(corners, radius, angle)
    return (255 - covered + inside.astype(np.uint16) * grey // 255).astype(np.uint8)


@cache
def _masks(corners: int, radius: int, angle: int) -> tuple[np.ndarray, np.ndarray]:
    """How much of each pixel, of 255, lies within the outline's inner edge and within its outer edge."""
    distance = _distance_outside(corners, radius)
    inside, covered = (
        np.asarray(Image.fromarray(mask.astype(np.uint8) * 255).rotate(angle, Image.Resampling.BILINEAR))
        for mask in (distance < -_HALF_OUTLINE, distance <= _HALF_OUTLINE)
    )
    return inside, covered


def _distance_outside(corners: int, radius: int) -> np.ndarray:
    """Each pixel's distance from the upright figure's edge, negative inside."""
    offsets = np.arange(-radius - _MARGIN, radius + _MARGIN + 1)
    up, right = -offsets[:, None], offsets[None, :]
    from_centre = np.hypot(up, right)
    if not corners:
        return from_centre - radius
    # A corner points up, except that the square has an edge there.
    normals = 2 * np.pi * (np.arange(corners) + (0 if corners == 4 else 0.5)) / corners
    along_normals = np.max([up * np.cos(normal) + right * np.sin(normal) for normal in normals], axis=0)
    from_edges = along_normals - round(radius * np.cos(np.pi / corners) - 0.01)
    return np.maximum(from_edges, from_centre - radius)  # The circle rounds off the corners.
