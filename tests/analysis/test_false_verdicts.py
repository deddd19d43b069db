"""Seeded simulations of the real procedures. docs/statistics.md has the rates from more trials."""

import pytest

from results.simulation import EVERY_SEED, PROCEDURES, World, false_share

WORLDS = {
    "1 arm": (World(1), 1500),
    "13 arms": (World(13), 600),
    "1 arm, 40 items": (World(1, 40), 150),
    "13 arms, 40 items": (World(13, 40), 60),
    "equal at the margin": (World(1, 400, gain=0.05), 150),
}


@pytest.mark.parametrize("procedure", PROCEDURES)
@pytest.mark.parametrize(("world", "trials"), WORLDS.values(), ids=WORLDS)
def test_at_most_six_percent_of_verdicts_are_false(world, trials, procedure):
    looks = PROCEDURES[procedure]
    assert false_share(world, looks, trials if len(looks) < 20 else trials // 2) <= 0.06


def test_looks_are_safe_at_the_worst_ratio_of_the_items_noise_to_the_seeds():
    looks = [(seeds, True) for seeds in (5, 7, 11, 16, 25, 38, 58, 100, 200, 1000)]
    assert false_share(World(1, luck=0.4), looks, 800) <= 0.045


def test_the_simulation_catches_repeated_t_tests_and_ignored_items():
    assert false_share(World(1), [(seeds, False) for seeds in EVERY_SEED], 200) > 0.2
    assert false_share(World(1, 40), PROCEDURES["20 seeds"], 100, cover_items=False) > 0.2
