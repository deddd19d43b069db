"""Drift in words, and as a page that shows the answers side by side."""

import math
from collections.abc import Sequence

from scipy.special import betaincinv

from replaybench.analysis.pages import filled_page
from replaybench.analysis.statistics import ALPHA, FEWEST_SEEDS, estimate
from replaybench.analysis.text import counted
from replaybench.pretrained.drift import STRETCH, TIMES_LESS_LIKELY, Change

_SHOWN_AT_FIRST = 20


def most_changed_first(changes: Sequence[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: (change.surprise, change.kl), reverse=True)


def summary(changes: Sequence[Change]) -> list[str]:
    count, in_kind = len(changes), sum(change.is_in_kind for change in changes)
    same = sum(change.base.text == change.tuned.text and not change.is_in_kind for change in changes)
    low, high = _interval_of_share(in_kind, count)
    kl = estimate([change.kl for change in changes])
    has_interval = count >= FEWEST_SEEDS and math.isfinite(kl.margin)
    interval = f"95% interval {max(0, kl.low):.3f} to {kl.high:.3f}" if has_interval else "too few for an interval"
    others = (
        f"Of the others, {same:,} stayed the same, and {count - in_kind - same:,} changed to something "
        "that the base might have written."
    )
    return [
        f"{in_kind:,} of {counted(count, 'answer')} changed in kind: {in_kind / count:.0%} "
        f"(95% interval {low:.0%} to {high:.0%}).",
        *([others] if in_kind < count else []),
        f"The KL divergence on the base's answers is {kl.mean:.3f} nats per token, "
        f"over {counted(count, 'request')} ({interval}).",
    ]


def report_page(changes: Sequence[Change], base: str, tuned: str, notes: Sequence[str]) -> str:
    ordered = most_changed_first(changes)
    return filled_page(
        "drift.html",
        base=base,
        tuned=tuned,
        summary=summary(changes),
        notes=notes,
        shown=ordered[:_SHOWN_AT_FIRST],
        folded=ordered[_SHOWN_AT_FIRST:],
        stretch=STRETCH,
        times=f"{TIMES_LESS_LIKELY:,}",
    )


def _interval_of_share(hits: int, count: int) -> tuple[float, float]:
    """Clopper and Pearson's, which still holds when none or all of the answers changed."""
    low = betaincinv(hits, count - hits + 1, ALPHA / 2) if hits else 0
    high = betaincinv(hits + 1, count - hits, 1 - ALPHA / 2) if hits < count else 1
    return low, high
