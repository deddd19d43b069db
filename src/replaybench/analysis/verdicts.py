"""From a family of paired gains to verdicts."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from replaybench.analysis.statistics import ALPHA, FEWEST_SEEDS, Estimate, holm

Outcome = Literal["better", "worse", "equal", "undecided"]

MORE_TEST_DATA = "needs more test data"
# More seeds may still decide a verdict that is undecided for one of these reasons, or that has `seeds_needed`.
OPEN = _ONE_SEED, _FEW_SEEDS, _TOO_CLOSE = "one seed", "few seeds", "too close to call"
_MOST_SEEDS = 1000
_FOR_80_PERCENT_POWER = 0.8416


@dataclass(frozen=True)
class Verdict:
    """`holm_p` is the corrected p-value against no difference. `reason` says why an outcome is undecided."""

    outcome: Outcome
    holm_p: float
    reason: str = ""
    seeds_needed: int | None = None


def decide(gains: Sequence[Estimate | None], within: float) -> list[Verdict]:
    """A gain is positive if the arm is ahead, and None if the arm has no paired runs.

    Such an arm still counts in Holm's correction. Otherwise its failure would make the other verdicts easier to reach.
    """
    differs = holm([gain.p if gain else 1.0 for gain in gains])
    is_close = holm([gain.p_beyond(within) if gain else 1.0 for gain in gains])
    next_levels = [ALPHA / max(1, sum(p >= ALPHA for p in family)) for family in (differs, is_close)]
    verdicts = []
    for gain, p, p_close in zip(gains, differs, is_close, strict=True):
        if gain and p < ALPHA:
            verdicts.append(Verdict("better" if gain.mean > 0 else "worse", p))
        elif p_close < ALPHA:
            verdicts.append(Verdict("equal", p))
        else:
            verdicts.append(Verdict("undecided", p, *_what_is_lacking(gain, within, *next_levels)))
    return verdicts


def seeds_needed(gain: Estimate, within: float, level: float, level_of_equality: float) -> int | None:
    """The total number of seeds that gives the sequential test 80% power, if this mean and spread are true."""

    def decides(n: int) -> bool:
        later, luck = replace(gain, n=n, sequential=True), _FOR_80_PERCENT_POWER * gain.sd / math.sqrt(n)
        size = abs(gain.mean)
        return later.margin_at(level) + luck < size or size + later.margin_at(level_of_equality) + luck < within

    seeds = bisect.bisect_left(range(_MOST_SEEDS + 1), True, lo=gain.n + 1, key=decides)
    return seeds if seeds <= _MOST_SEEDS else None


def _what_is_lacking(gain: Estimate | None, within: float, *levels: float) -> tuple[str, int | None]:
    if gain is None:
        return "no paired runs", None
    if gain.n == 1:
        return _ONE_SEED, None
    if gain.identical:
        return "identical", None
    if gain.n < FEWEST_SEEDS:
        return _FEW_SEEDS, None
    if seeds := seeds_needed(gain, within, *levels):
        return f"~{seeds} seeds", seeds
    if gain.items and gain.items.error > gain.sd / math.sqrt(gain.n):
        return MORE_TEST_DATA, None
    return _TOO_CLOSE, None
