"""Seeded simulations of the real procedures. docs/statistics.md has the rates from more trials."""

import pytest

from results.simulation import EVERY_SEED, PROCEDURES, World, false_share


@pytest.mark.parametrize("procedure", PROCEDURES)
@pytest.mark.parametrize(
    ("world", "trials"),
    [(World(1), 1500), (World(13), 600), (World(1, 40), 150), (World(13, 40), 50), (World(1, 400, gain=0.05), 150)],
    ids=["1 arm", "13 arms", "1 arm, 40 items", "13 arms, 40 items", "equal at the margin"],
)
def test_at_most_six_percent_of_verdicts_are_false(world, trials, procedure):
    assert false_share(world, PROCEDURES[procedure], trials) <= 0.06


def test_the_simulation_catches_repeated_t_tests_and_ignored_items():
    assert false_share(World(1), [(seeds, False) for seeds in EVERY_SEED], 200) > 0.2
    assert false_share(World(1, 40), PROCEDURES["20 seeds"], 100, cover_items=False) > 0.2
