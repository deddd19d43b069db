import numpy as np
import pytest
from streams import COLOUR, GREY, run_for

from replaybench.cli import main
from replaybench.cli.advice import show_advice
from replaybench.errors import ReplayBenchError
from replaybench.experiments import race
from replaybench.experiments.race import Contender
from replaybench.experiments.recommendation import paper_rule, recommend, seconds_in
from replaybench.running.execution import Execution
from replaybench.running.runner import Ended


class ScriptedRunner:
    """Accuracy is a strategy's true level, plus the seed's luck, less a price for a learning rate other than 0.03."""

    def __init__(self, levels, runs_allowed=10_000, noise_seed=0):
        self.levels, self.left, self.rng, self.seen = levels, runs_allowed, np.random.default_rng(noise_seed), []

    def train(self, runs):
        ended = Ended()
        for run in runs[: max(0, self.left)]:
            level = self.levels[run.spec.select]
            accuracy = (level or 0) + run.spec.seed % 7 / 100 + self.rng.normal(0, 0.01) - 0.1 * (run.spec.lr != 0.03)
            status, metrics = ("diverged", {}) if level is None else ("finished", {"accuracy": accuracy})
            ended.results[run.id] = {"status": status, "metrics": metrics}
            self.seen.append(run.spec)
        self.left -= len(runs)
        return ended


def raced(runner):
    baseline, *rivals = (Contender(select, run_for(select=select)) for select in runner.levels)
    race.race(runner, baseline, rivals)
    return baseline, rivals


def test_a_race_tunes_everyone_alike_drops_losers_and_finds_the_best():
    runner = ScriptedRunner({"random": 0.6, "mir": 0.7, "kmeans": 0.3, "loss": None})
    baseline, (best, loser, unstable) = raced(runner)
    searched = [(spec.select, spec.lr) for spec in runner.seen if spec.seed in race.SEARCH_SEEDS]
    assert sorted(searched) == sorted([(name, lr) for name in runner.levels for lr in (0.03, 0.1, 0.3)] * 2)
    assert baseline.run.spec.lr == best.run.spec.lr == 0.03
    assert (len(best.results), len(loser.results), len(unstable.results)) == (30, 3, 1)
    assert (loser.dropped, unstable.dropped) == ("clearly behind mir", "diverged")
    assert race.winner(baseline, [best, loser, unstable])[0] is best


def test_equal_strategies_seldom_win():
    runners = (ScriptedRunner({"random": 0.6, "mir": 0.6, "loss": 0.6}, 40, seed) for seed in range(40))
    assert sum(race.winner(*raced(runner)) is not None for runner in runners) <= 3


def test_the_same_small_gap_on_three_seeds_drops_nobody():
    leader, rival = (
        Contender(label, None, [{"status": "finished", "metrics": {"accuracy": (n - gap) / 64}} for n in (40, 44, 42)])
        for label, gap in (("random", 0), ("mir", 1))
    )
    race._drop_clear_losers(leader, [rival])
    assert not rival.dropped


def test_a_round_that_the_deadline_cuts_short_counts_for_nobody():
    baseline, (rival,) = raced(ScriptedRunner({"random": 0.6, "mir": 0.61}, runs_allowed=12 + 5))
    assert len(baseline.results) == len(rival.results) == 2
    assert race.winner(baseline, [rival]) is None


def test_the_papers_rule():
    many = np.zeros((120, 3, 8, 8), np.uint8) + 9, np.arange(120) % 24
    choices = [paper_rule(run_for(data=data, tasks=2)).choice for data in (GREY, COLOUR, many)]
    assert choices == ["random", "bald:hard", "entropy:hard"]


def test_budgets():
    assert [seconds_in(text) for text in ("0", "90s", "10m", "1.5h")] == [0, 90, 600, 5400]
    for text in ("10", "-1m", "soon"):
        with pytest.raises(ReplayBenchError, match="unit"):
            seconds_in(text)


def test_no_budget_gives_the_labelled_rule_and_python_that_runs(capsys, tmp_path):
    with pytest.raises(SystemExit) as stop:
        main(["recommend", "--budget", "0", "--samples-per-task", "10", "--out", str(tmp_path / "out")])
    assert not stop.value.code
    printed, namespace = capsys.readouterr().out, {}
    assert "paper's rule alone" in printed
    assert not (tmp_path / "out").exists()
    exec(printed[printed.index("import replaybench") :], namespace)
    assert namespace["result"]["spec"]["samples_per_task"] == 10


def test_a_real_race_never_touches_test_data(tmp_path, monkeypatch, capsys):
    from replaybench import load_results

    monkeypatch.setattr(race, "_MOST_SEEDS", 3)
    monkeypatch.setattr(race, "SEARCH_SEEDS", (2000,))
    show_advice(advice := recommend({"data": GREY, "tasks": 2, "batch": 20}, 3600, Execution(tmp_path, jobs=1)))
    records = load_results(tmp_path)
    assert len(records) == 4 * (3 + 3)
    assert {record["evaluate_on"] for record in records} == {"validation"}
    printed = " ".join(capsys.readouterr().out.split())
    assert (f"Use {advice.winner[0].label}." if advice.winner else "Nothing beat random") in printed
    assert "replaybench.ReplayBuffer(500" in printed


def test_a_budget_that_is_too_small_says_so(tmp_path, capsys):
    show_advice(recommend({"data": GREY}, 1e-6, Execution(tmp_path, jobs=1)))
    assert "budget ran out" in capsys.readouterr().out
