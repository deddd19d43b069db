"""The manual's tables are those of the files in results/."""

import re
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import ttest_1samp

from replaybench.analysis.packs import SUFFIX, read_pack
from results import tables
from results.pages import PAGES, TABLES, rebuilt
from results.prose import PHRASES, pattern_of, with_todays_figures

FIRST_SEED_AFTER_PILOTS = {"raven-claims": 10}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_is_what_bin_results_would_write(page):
    assert page.read_text(encoding="utf-8") == rebuilt(page)


def test_every_table_stands_once():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert sorted(re.findall(r"^<!-- table (\S+) -->$", text, flags=re.MULTILINE)) == sorted(TABLES)


def test_every_phrase_with_a_figure_stands_in_a_page():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [phrase for phrase in PHRASES if not pattern_of(phrase).search(text)] == []


def test_a_stale_figure_in_a_sentence_is_rewritten_and_its_line_break_kept():
    sentence = "The loss was {}% higher, and training took\n  about {} times as long, in 3 runs."
    assert with_todays_figures(sentence.format(12, 0.25)) == sentence.format(5, 1.6)


@pytest.mark.parametrize("path", sorted(tables.HERE.glob(f"*{SUFFIX}")), ids=lambda path: path.name)
def test_every_kept_run_is_readable_and_counted(path):
    pack = read_pack(path)
    counted = pack.results.keys() - (pack.plan.trial_ids() if pack.plan else set())
    for_omega = {result.get("omega_reference") for result in pack.results.values()}
    assert pack.plan is None or counted <= pack.plan.run_ids() | for_omega
    seeds = {pack.results[run]["spec"]["seed"] for run in counted}
    first = 3000 if pack.plan and pack.plan.command.startswith("replaybench recommend") else 0
    first = FIRST_SEED_AFTER_PILOTS.get(path.name.removesuffix(SUFFIX), first)
    assert seeds == set(range(first, first + len(seeds)))


def test_a_pair_is_first_minus_second_seed_by_seed():
    mnist = tables.section("mnist-strategies")
    mir, random = tables.arm(mnist, "mir"), tables.arm(mnist, "random")
    assert tables.paired(mir, random) == mir.comparison.difference
    gap = mir.estimates["forgetting"].mean - random.estimates["forgetting"].mean
    assert tables.paired(mir, random, "forgetting").mean == pytest.approx(gap)


def test_the_papers_figures_are_those_of_the_data_set():
    for data, accuracy in (("mnist", 0.877), ("cifar10", 0.402), ("miniimagenet", 0.122)):
        beside = tables.beside_paper(tables.section("mnist-strategies"), data)
        assert tables.arm(beside, "entropy:hard").paper["accuracy"] == accuracy


@pytest.mark.parametrize(("unrun", "family"), [(None, 2), ("entropy:easy", 3)])
def test_a_difference_is_tested_against_the_papers_and_arms_without_runs_count(unrun, family):
    mnist = tables.beside_paper(tables.section("mnist-strategies"), "mnist")
    random, mir, kmeans = (tables.arm(mnist, label) for label in ("random", "mir", "kmeans"))
    arms = [random, replace(mir, paper={"accuracy": 0.885}), kmeans]
    if unrun:
        arms.append(replace(tables.arm(mnist, unrun), comparison=replace(mir.comparison, difference=None)))
    gains = np.subtract(mir.values("accuracy", range(20)), random.values("accuracy", range(20)))
    p = family * ttest_1samp(gains, 0.885 - 0.870).pvalue
    asked = replace(mnist, arms=arms)
    _, _, of_mir, of_kmeans = tables.questions([(asked, tables.papers_differences(asked))]).splitlines()
    assert of_mir.endswith(f"| better | +1.5 | {p:.3f} |")
    assert "| undecided | +0.6 |" in of_kmeans


def test_a_published_row_shows_its_gap_or_that_it_has_not_run():
    random = tables.arm(tables.section("mnist-strategies"), "random")
    mean = random.estimates["accuracy"].mean
    assert tables.beside_published({"accuracy": mean - 0.019}, random, has_aim=True)[2:] == ["20", "+1.9", "met"]
    assert tables.beside_published({"accuracy": mean + 0.021}, random, has_aim=True)[3:] == ["-2.1", "**missed**"]
    unrun = replace(random, finished={})
    figures = {"accuracy": 0.8043, "accuracy_spread": 0.0189}
    assert tables.beside_published(figures, unrun, has_aim=False) == ["80.4 ± 1.9", "not run", "", "", ""]
