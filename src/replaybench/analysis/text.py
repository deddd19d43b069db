"""Numbers and names as plain text."""

import math
import unicodedata
from collections.abc import Mapping, Sequence

from replaybench.analysis.measures import Metric
from replaybench.analysis.statistics import Estimate

NOTHING = "-"
_UNPRINTABLE = ("Cc", "Cs", "Zl", "Zp")


def percent(value: Estimate | None) -> str:
    return _with_margin(value, 100, "z.1f", ".1f")


def points(value: Estimate | None) -> str:
    return _with_margin(value, 100, "+z.2f", ".2f")


def level(value: Estimate | None, metric: Metric) -> str:
    return percent(value) if metric.is_share else _unscaled(value, "", metric)


def change(value: Estimate | None, metric: Metric) -> str:
    return points(value) if metric.is_share else _unscaled(value, "+", metric)


def single(value: float, metric: Metric) -> str:
    return format(
        metric.scale * value, "z.1f" if metric.is_share else "z.3f" if _is_usual_loss(value, metric) else "z.4g"
    )


def size(count: float) -> str:
    """A number of bytes, to three digits and with its unit."""
    rounded = float(f"{count:.3g}")
    power = min(4, int(math.log10(max(1, rounded))) // 3)
    return f"{rounded / 1000**power:g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def printable(text: str) -> str:
    """Line breaks and control characters in a name would end a table's row or make an SVG file unreadable."""
    return "".join(" " if unicodedata.category(letter) in _UNPRINTABLE else letter for letter in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(labels: Sequence[str]) -> str:
    if len(labels) > 3:
        return f"{len(labels)} arms"
    *others, last = (f'"{label}"' if "," in label else label for label in labels)
    return f"{', '.join(others)} and {last}" if others else last


def settings_text(settings: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def _is_usual_loss(value: float, metric: Metric) -> bool:
    """Losses of this size get three decimals, so that a column of them lines up."""
    return metric.is_loss and 0.02 <= abs(value) < 1000


def _unscaled(value: Estimate | None, sign: str, metric: Metric) -> str:
    """For a metric that is not a share. A usual loss gets three decimals, and others give the interval two digits."""
    if value and (_is_usual_loss(value.mean, metric) or _is_usual_loss(value.margin, metric)):
        return _with_margin(value, 1, f"{sign}z.3f", ".3f")
    if value and 1e-6 < value.margin < 1e9:
        decimals = max(0, 1 - math.floor(math.log10(value.margin)))
        return _with_margin(value, 1, f"{sign}z,.{decimals}f", f",.{decimals}f")
    return _with_margin(value, 1, f"{sign}z.4g", ".2g")


def _with_margin(value: Estimate | None, scale: float, mean_style: str, margin_style: str) -> str:
    if value is None:
        return NOTHING
    mean = format(value.mean * scale, mean_style)
    return f"{mean} ± {value.margin * scale:{margin_style}}" if math.isfinite(value.margin) else mean


def amount(value: Estimate | None, scale: float = 1) -> str:
    mean = value.mean * scale if value else 0
    style = ",.0f" if mean >= 100 else ".1f" if mean >= 1 else ".2f" if mean >= 0.1 else ".3f"
    return _with_margin(value, scale, style, style)
