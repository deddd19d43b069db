"""What all figures share: their look, their layout in inches, and turning them into files."""

import io
import logging
import math
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.text import Text

from replaybench.analysis.statistics import Estimate
from replaybench.analysis.text import printable

WIDTH = 9.0
# Labels for optional marks. The page looks for them, so that a caption explains only the marks that are drawn.
INTERVAL, OFF_SCALE, BREAK = "interval", "off scale", "break"
INK, MUTED, FAINT = "#1c2430", "#5d6877", "#c5cbd3"

_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # dollar signs in a name must not start a formula
    "svg.fonttype": "none",  # text stays text, in any script that the viewer has a font for
    "svg.hashsalt": "replaybench",  # the same results give the same bytes
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "text.color": INK,
    "axes.edgecolor": FAINT,
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e9ecf0",
    "xtick.color": FAINT,
    "ytick.color": FAINT,
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "legend.frameon": False,
}

# Fallback fonts for a PDF, which must embed its glyphs. Matplotlib's default font lacks East Asian scripts.
_WIDE_FONTS = ("Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei", "Droid Sans Fallback")


@contextmanager
def house_style() -> Iterator[None]:
    """Figures are both built and saved inside this, so that the user's own Matplotlib settings do not apply."""
    installed = {font.name for font in fontManager.ttflist}
    families = ["sans-serif", *(name for name in _WIDE_FONTS if name in installed)]
    with matplotlib.style.context(["default", _STYLE | {"font.family": families}]):
        yield


def blank_figure(height: float) -> Figure:
    return Figure(figsize=(WIDTH, height))


def add_footnote(figure: Figure, words: str) -> None:
    figure.text(0.99, 0.05 / figure.get_figheight(), words, ha="right", va="bottom", size=8, color=MUTED)


def add_axes(figure: Figure, left: float, bottom: float, width: float, height: float) -> Axes:
    """Place axes in inches. Matplotlib's automatic layout draws every figure twice."""
    across, up = figure.get_size_inches()
    return figure.add_axes((left / across, bottom / up, width / across, height / up))


def shortened(name: str, letters: int = 36) -> str:
    """Cuts from the middle, since labels often differ only at their start or only at their end."""
    name = printable(name)
    return name if len(name) <= letters else f"{name[: letters // 2]}…{name[-((letters - 1) // 2) :]}"


def text_width(names: Iterable[str], points: float = 9) -> float:
    """A generous guess in inches at the widest name. The viewer's font decides the real width."""

    def ems(letter: str) -> float:
        return 1.0 if _is_wide(letter) or letter in "mwMW" else 0.6 + 0.1 * letter.isupper()

    return max((sum(map(ems, name)) for name in names), default=0) * points / 72


def scale_without_collapses(descending: Sequence[Estimate], including: float, gap: float = 0.05) -> tuple[float, float]:
    """Axis limits that leave out arms far below the rest, since those would squeeze the rest together."""
    low = high = including
    for shown, value in enumerate(descending):
        margin = value.margin if math.isfinite(value.margin) else 0
        far_below = value.mean + margin < low - max(2 * (high - low), gap)
        if far_below and high > low and 3 * shown >= len(descending):
            break
        low, high = min(low, value.mean - margin), max(high, value.mean + margin)
    padding = 0.08 * (high - low) or 0.01
    return low - padding, high + padding


def rendered(figure: Figure, file_format: str, name: str) -> bytes:
    content = io.BytesIO()
    # Publishers want TrueType in a PDF, but Matplotlib cannot embed most East Asian fonts that way.
    wide = file_format == "pdf" and any(_is_wide(letter) for text in figure.findobj(Text) for letter in text.get_text())
    with warnings.catch_warnings(record=True) as caught, matplotlib.rc_context({"pdf.fonttype": 3 if wide else 42}):
        warnings.simplefilter("always")
        figure.savefig(content, format=file_format, metadata={"Date" if file_format == "svg" else "CreationDate": None})
    if file_format == "pdf" and any("Glyph" in str(warning.message) for warning in caught):
        logging.getLogger("replaybench").warning("%s.pdf lacks a font for some characters; its SVG has them", name)
    return content.getvalue()


def _is_wide(letter: str) -> bool:
    return unicodedata.east_asian_width(letter) in ("W", "F")
