"""What a comparison does when the user says little, through public names alone."""

from pathlib import Path

import numpy as np
import pytest
from streams import GREY, PUZZLES

import replaybench
from replaybench import ReplayBenchError

pytestmark = pytest.mark.usefixtures("here")
ONE_SEED = {"seeds": 1, "jobs": 1}
SMALL = {"data": GREY, "tasks": 2, "memory": 20}
METHODS = ["replay", "er-ace", "der++", "mir", "scr", "aser", "gdumb"]


def test_the_fields_methods_run_by_name_and_the_table_says_where_their_work_differs():
    records = replaybench.compare(
        method=",".join(METHODS), data=GREY, tasks=2, samples_per_task=10, out="out", **ONE_SEED
    )
    by_method = {record["method"]: record for record in records}
    assert list(by_method) == METHODS and {record["status"] for record in records} == {"finished"}
    assert [by_method[name]["select"] for name in ("der++", "mir", "aser")] == ["random", "mir-least", "aser-even"]
    assert (by_method["er-ace"]["head"], by_method["scr"]["predict"]) == ("cosine", "ncm")
    for export in ("md", "tex"):
        table = next(Path("out/tables").glob(f"*-results.{export}")).read_text(encoding="utf-8")
        assert "replay batch: 10 for 5 arms; 100 for scr" in table and "128 for gdumb" in table


def test_a_method_keeps_what_defines_it():
    records = replaybench.compare(["entropy"], method=["der++", "mir"], loss="er-ace", **SMALL, **ONE_SEED)
    assert [(record["method"], record["select"], record["loss"]) for record in records] == [
        ("replay", "random", "er-ace"),
        ("der++", "entropy:hard", "der++"),
        ("mir", "mir-least", "er-ace"),
    ]
    with pytest.raises(ReplayBenchError, match="loss has no effect with method er-ace, which has loss=er-ace"):
        replaybench.run(method="er-ace", loss="der++", **SMALL)


def test_a_refusal_names_its_arm():
    with pytest.raises(ReplayBenchError, match=r"^the arm scr cannot run: memory \(20\) must be at least"):
        replaybench.compare(method=["er-ace", "scr"], **SMALL)
    Path("study.toml").write_text("[[arm]]\nlabel = 'mine'\nsettings = { candidates = 2, select = 'mir' }")
    with pytest.raises(ReplayBenchError, match=r"^the arm mine cannot run: candidates"):
        replaybench.study("study.toml")


@pytest.mark.parametrize(
    "more",
    [
        {"bounds": True},
        {"method": ["replay", "gdumb"]},
    ],
    ids=str,
)
def test_adding_an_arm_never_changes_another(more):
    def replaying(**keywords):
        records = replaybench.compare(["entropy"], epochs=2, **SMALL, **ONE_SEED, **keywords)
        return [(record["id"], record["epochs"]) for record in records if record["method"] == "replay"]

    alone = replaying()
    assert replaying(**more) == alone and [epochs for _, epochs in alone] == [2, 2]


def test_the_offline_bound_trains_until_it_stops_improving():
    x = np.random.default_rng(0).normal(size=(600, 2))
    data = x, 2 * (x[:, 0] * x[:, 1] > 0) + (np.hypot(*x.T) > 1.18)
    records = replaybench.compare(["random"], data=data, batch=40, epochs=2, bounds=True, **ONE_SEED)
    bound = next(record for record in records if record["method"] == "offline")
    assert bound["validation"] == 0  # It has the same stream as the other arms.
    assert bound["epochs"] > 2

    def accuracy(**settings):
        # With 120 test items, one seed's figure is too noisy.
        runs = [
            replaybench.run(data=data, method="offline", batch=40, lr=0.2, seed=seed, **settings) for seed in range(6)
        ]
        return np.mean([run["metrics"]["accuracy"] for run in runs])

    assert accuracy() > max(accuracy(epochs=3) + 0.05, accuracy(epochs=30) - 0.02)


def test_the_bound_has_the_augmentation_of_the_recipe_that_it_bounds():
    records = replaybench.compare(preset="best", bounds=True, samples_per_task=10, tasks=2, test_per_task=5, **ONE_SEED)
    assert [(record["method"], record["crop"], record["warp"]) for record in records] == [
        ("replay", 0, 0),
        ("replay", 1, 0.3),
        ("finetune", 0, 0),
        ("offline", 1, 0.3),
    ]


def test_early_stopping_never_looks_at_the_items_that_it_is_scored_on():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 8)), rng.integers(2, size=200)

    def accuracy(labels):
        data = {"train": (x[:100], y[:100]), "validation": (x[100:190], labels), "test": (x[190:], y[190:])}
        return replaybench.run(data=data, method="offline", tasks=1, evaluate_on="validation")["metrics"]["accuracy"]

    # One model is right on each item under exactly one of two opposite labellings.
    assert accuracy(y[100:190]) + accuracy(1 - y[100:190]) == pytest.approx(1)


def test_regression_on_correlated_columns_fits_by_default():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 1)) + 0.5 * rng.normal(size=(1000, 30))
    data = x, x.mean(1), np.arange(1000) // 500
    for settings in ({}, {"optimizer": "sgd"}, {"momentum": 0.5}):
        assert replaybench.run(data=data, target="regression", **settings)["metrics"]["loss"] < 0.02


def test_with_one_task_nothing_about_replay_is_compared():
    x = np.random.default_rng(0).normal(size=(100, 4))
    table = {"data": (x, x.sum(1)), "target": "regression"}
    for call in (
        lambda: replaybench.compare(["loss:easy"], **table),
        lambda: replaybench.compare(method=["replay", "finetune"], **table),
        lambda: replaybench.run(select="mir", **table),
        lambda: replaybench.recommend(**table, budget=0),
    ):
        with pytest.raises(ReplayBenchError, match="only one task, so nothing would be replayed"):
            call()
    assert replaybench.run(select="mir", replay_first_task=True, **table)["replay"]["by_age"][0] > 0


def test_the_best_preset_replays_puzzles_at_random():
    result = replaybench.run(**PUZZLES, preset="best", base_epochs=1, samples_per_task=2)
    assert result["spec"]["select"] == "random" and result["data"]["notes"] is not None


def test_a_second_command_keeps_the_first_ones_report():
    def report(folder="out"):
        names = ("report.html", "tables/*", "figures/*")
        return {path.name: path.read_bytes() for name in names for path in Path(folder).glob(name)}

    replaybench.compare(["entropy"], **SMALL, **ONE_SEED, out="out")
    replaybench.compare(["entropy"], **SMALL, seeds=2, jobs=1, out="out")
    assert not Path("out/earlier").exists()  # More seeds only add to a report.
    first = report()
    replaybench.compare(["entropy"], **SMALL, lr=0.01, **ONE_SEED, out="out")
    assert report("out/earlier/1") == first != report()


def test_labels_with_fractions_are_classes_only_if_the_user_says_so():
    rows = (f"{number / 7},{number % 4 / 2}" for number in range(80))
    Path("ratings.csv").write_text("\n".join(["size,label", *rows]))
    with pytest.raises(ReplayBenchError, match=r"fractions, such as 0\.5; --set target=regression .* target=class"):
        replaybench.run(data="ratings.csv")
    assert len(replaybench.run(data="ratings.csv", target="class")["data"]["class_names"]) == 4


def test_given_parts_that_overlap_are_refused_unless_it_is_by_a_few_samples():
    y = np.arange(600) % 4
    x = np.random.default_rng(0).normal(size=(600, 4))

    def run(copies, **settings):
        data = {"train": (x[: 200 + copies], y[: 200 + copies]), "test": (x[200:], y[200:])}
        return replaybench.run(data=data, samples_per_task=10, **settings)

    with pytest.raises(ReplayBenchError, match=r"40 held-out samples have a copy .* group_column=none"):
        run(40)
    assert run(40, group_column="none")["status"] == "finished"
    assert "though 3 held-out samples have a copy" in " ".join(run(3)["data"]["notes"])


def test_a_call_that_plans_too_many_runs_is_refused():
    with pytest.raises(ReplayBenchError, match="130,000 runs are planned"):
        replaybench.compare(seeds=10_000, **SMALL)
