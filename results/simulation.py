"""How often each procedure gives a false verdict, on made-up runs. `python -m results.simulation` prints the table."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from replaybench.analysis.statistics import ALPHA, Estimate, ItemNoise, item_noise, paired_difference
from replaybench.analysis.verdicts import decide

Looks = list[tuple[int, bool]]  # The seeds so far, and whether the sequential test is used.

EVERY_SEED = range(2, 31)
PROCEDURES: dict[str, Looks] = {
    "3 seeds": [(3, False)],
    "20 seeds": [(20, False)],
    "A look after every seed": [(seeds, True) for seeds in EVERY_SEED],
    "5 seeds, then automatic ones": [(5, False), *((seeds, True) for seeds in (5, 7, 9, 11, 13, 16, 20, 25, 30))],
}


@dataclass(frozen=True)
class World:
    """Every arm's true accuracy is `gain` above the baseline's.

    Without `items`, a run gives a normal number, and `luck` is what a test set so large that its error is known adds to
    all an arm's seeds. Between a third and a half of the seeds' noise, it is hardest on the sequential test.
    """

    arms: int
    items: int = 0
    gain: float = 0
    luck: float = 0

    def differences(self, seeds: int, rng: np.random.Generator) -> np.ndarray:
        """By arm, seed and item. All arms share the baseline's runs, and all seeds share the items."""
        arms = 1 + self.arms
        if not self.items:
            values = rng.normal(0, 0.03, (arms, seeds, 1))
            values += rng.normal(0, 0.03 * self.luck, (arms, 1, 1)) if self.luck else 0
            return values[1:] - values[0] + self.gain
        # An item's difficulty, an arm's own skill on it, a seed's luck, and the rest.
        noises = {(1, 1, self.items): 1, (arms, 1, self.items): 0.4, (arms, seeds, 1): 0.05}
        noises[arms, seeds, self.items] = 0.3
        skill = sum(rng.standard_normal(shape, np.float32) * size for shape, size in noises.items())
        accuracies = np.array([0.7, *[0.7 + self.gain] * self.arms])[:, None, None]
        right = (skill < ndtri(accuracies) * np.linalg.norm(list(noises.values()))).astype(np.float32)
        return right[1:] - right[0]


def false_share(world: World, looks: Looks, trials: int, cover_items: bool = True) -> float:
    """The share of trials in which any look gives any arm a false verdict. A `gain` is also the margin of equality."""
    rng, false = np.random.default_rng(0), ("equal", "worse") if world.gain else ("better", "worse")

    def gain_of(table: np.ndarray, sequential: bool) -> Estimate:
        means, noise = table.mean(1, dtype=float), None
        if world.items and cover_items:
            deviations = (table - means[:, None]) / np.sqrt(world.items * (world.items - 1))
            noise = item_noise(deviations, np.array([world.items]))
        elif world.luck and cover_items:
            noise = ItemNoise(0.03 * world.luck * np.sqrt(2), df=1e9)
        return paired_difference(means, np.zeros_like(means), noise, sequential)

    def errs(tables: np.ndarray, means: np.ndarray, sequential: bool) -> bool:
        # For speed: a first false verdict needs an arm whose corrected interval misses the truth.
        least_margin = -ndtri(ALPHA / world.arms / 2) * means.std(1) / np.sqrt(means.shape[1])
        far = np.abs(means.mean(1) - world.gain) >= least_margin
        suspects = (gain_of(table, sequential) for table in tables[far])
        if all(abs(each.mean - world.gain) <= each.margin_at(ALPHA / world.arms) for each in suspects):
            return False
        return any(
            each.outcome in false for each in decide([gain_of(table, sequential) for table in tables], world.gain)
        )

    def trial() -> bool:
        tables = world.differences(looks[-1][0], rng)
        means = tables.mean(2, dtype=float)
        return any(errs(tables[:, :seeds], means[:, :seeds], sequential) for seeds, sequential in looks)

    return sum(trial() for _ in range(trials)) / trials


def print_table() -> None:
    worlds = {"Seeds alone": {}, "40 items": {"items": 40}, "400 items": {"items": 400}}
    worlds["Very many items"] = {"luck": 0.4}
    worlds["False `equal`"] = {"items": 400, "gain": 0.05}
    rows = [(name, looks, True) for name, looks in PROCEDURES.items()]
    rows.append(("*Unsound: 20 seeds, ignoring items*", PROCEDURES["20 seeds"], False))
    rows.append(("*Unsound: that, with a t test after every seed*", [(n, False) for n in range(2, 21)], False))
    print(f"| Procedure | {' | '.join(worlds)} |\n" + "|---" * (1 + len(worlds)) + "|")
    for name, looks, cover in rows:
        shares = (
            [false_share(World(arms, **each), looks, 1000 if "items" in each else 5000, cover) for arms in (1, 13)]
            for each in worlds.values()
        )
        print(f"| {name} | {' | '.join(f'{one:.1%}, {many:.1%}' for one, many in shares)} |", flush=True)


if __name__ == "__main__":
    print_table()
