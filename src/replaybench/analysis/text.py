"""Numbers and names as plain text."""

import math
import unicodedata
from collections.abc import Mapping, Sequence

from replaybench.analysis.measures import Metric
from replaybench.analysis.statistics import Estimate

NOTHING = "-"
_UNPRINTABLE = ("Cc", "Cs", "Zl", "Zp")


def percent(value: Estimate | None, with_sd: bool = False) -> str:
    return _with_margin(value, 100, "z.1f", ".1f", with_sd)


def points(value: Estimate | None) -> str:
    return _with_margin(value, 100, "+z.2f", ".2f")


def level(value: Estimate | None, metric: Metric, with_sd: bool = False) -> str:
    """The mean ± its 95% interval or, `with_sd`, ± the standard deviation over seeds."""
    return percent(value, with_sd) if metric.is_share else _unscaled(value, "", metric, with_sd)


def change(value: Estimate | None, metric: Metric) -> str:
    return points(value) if metric.is_share else _unscaled(value, "+", metric)


def single(value: float, metric: Metric) -> str:
    return format(
        metric.scale * value, "z.1f" if metric.is_share else "z.3f" if _is_usual_loss(value, metric) else "z.4g"
    )


def amount(value: Estimate | None, scale: float = 1) -> str:
    """The mean of a cost, such as seconds or FLOPs."""
    if value is None:
        return NOTHING
    mean = value.mean * scale
    return format(mean, ",.0f" if mean >= 100 else ".1f" if mean >= 1 else ".2f" if mean >= 0.1 else ".3f")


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


def _unscaled(value: Estimate | None, sign: str, metric: Metric, with_sd: bool = False) -> str:
    """A usual loss gets three decimals. Any other number gets as many as show two digits of its margin."""
    if value is None:
        return NOTHING
    margin = _margin(value, with_sd)
    if _is_usual_loss(value.mean, metric) or _is_usual_loss(margin, metric):
        return _with_margin(value, 1, f"{sign}z.3f", ".3f", with_sd)
    if 1e-6 < margin < 1e9:
        decimals = max(0, 1 - math.floor(math.log10(margin)))
        return _with_margin(value, 1, f"{sign}z,.{decimals}f", f",.{decimals}f", with_sd)
    return _with_margin(value, 1, f"{sign}z.4g", ".2g", with_sd)


def _with_margin(
    value: Estimate | None, scale: float, mean_style: str, margin_style: str, with_sd: bool = False
) -> str:
    if value is None:
        return NOTHING
    mean, margin = format(value.mean * scale, mean_style), _margin(value, with_sd)
    return f"{mean} ± {margin * scale:{margin_style}}" if math.isfinite(margin) else mean


def _margin(value: Estimate, with_sd: bool) -> float:
    """One seed has no standard deviation, and its interval is unbounded."""
    return value.sd if with_sd and value.n > 1 else value.margin
