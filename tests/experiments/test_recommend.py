from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from experiments.commands import TINY_SETTINGS, succeed

import replaybench
from replaybench.experiments import race, recommendation
from replaybench.experiments.choosing import choose
from replaybench.experiments.classifier_check import checked_against, classifier_takes
from replaybench.experiments.designer import Designer
from replaybench.experiments.procedure import seconds_in
from replaybench.running.runner import Runner

pytestmark = pytest.mark.usefixtures("here")
Y = np.arange(800) % 4
X = (np.random.default_rng(0).normal(size=(800, 4)) + 5 * np.eye(4)[Y]).astype(np.float32)


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr(race, "estimated_seconds", lambda run: 1)
    monkeypatch.setattr("replaybench.experiments.procedure.MOST_AUTOMATIC_SEEDS", 5)


def one_class(pool, view, rng):
    return -pool.labels


def test_the_shortlist_follows_the_classes_in_a_task():
    many = np.zeros((120, 3, 8, 8), np.uint8) + 9, np.arange(120) % 24
    few, lots = (recommendation.shortlist(Designer().run_for({"data": data, "tasks": 2})) for data in ((X, Y), many))
    assert "bald:hard" in few and "bald:hard" not in lots


def test_budgets():
    assert [seconds_in(text) for text in ("0", "90s", "10m", "1.5h", 20)] == [0, 90, 600, 5400, 20]
    for text in ("10", "-1m", "soon", True, float("nan")):
        with pytest.raises(replaybench.ReplayBenchError, match="unit"):
            seconds_in(text)


def test_no_budget_says_that_nothing_was_measured_and_gives_python_that_runs():
    printed, namespace = succeed("recommend", "--budget", 0, "--samples-per-task", 10, "--out", "out").out, {}
    assert "Nothing was measured on your data" in " ".join(printed.split()) and not Path("out").exists()
    exec(printed[printed.index("import replaybench") :], namespace)
    assert namespace["result"]["spec"].items() >= {"samples_per_task": 10, "preset": "best"}.items()
    assert "'trained-model-2'" in succeed("recommend", "--budget", 0).out


def test_the_printed_network_predicts_from_the_users_raw_rows():
    rows = [",".join(map(str, [*(100 * x + 1000), "abcd"[y]])) for x, y in zip(X, Y, strict=True)]
    Path("it's \\n.csv").write_text("\n".join(["p,q,r,s,label", *rows]))
    printed = succeed("recommend", "--data", "it's \\n.csv", "--budget", 0).out
    exec(printed[printed.index("import replaybench") :], {})
    assert np.mean(replaybench.load_model("trained-model").predict("it's \\n.csv") == np.array(list("abcd"))[Y]) > 0.9


def test_a_race_never_touches_test_data_and_its_settings_run():
    advice = replaybench.recommend(one_class, data=(X, Y), tasks=2, batch=20, jobs=1, out="out")
    records = replaybench.load_results("out")
    assert len(records) == 2 * (3 * 2 + 5) and {record["evaluate_on"] for record in records} == {"validation"}
    random, rival = advice["arms"]
    assert (
        advice["decided"] and advice["choice"] == "random" and rival["strategy"] == "one_class" and rival["pairs"] == 5
    )
    spec = replaybench.run(**advice["settings"])["spec"]
    assert (spec["select"], spec["lr"], spec["evaluate_on"]) == ("random", random["tuned_lr"], "test")
    assert "What to replay on" in Path("out/report.html").read_text(encoding="utf-8")


def test_the_winner_is_the_arm_furthest_ahead_of_those_that_beat_random():
    from analysis.synthetic import summary

    random, noise = np.array([0.6, 0.7, 0.65, 0.6, 0.7]), np.array([1, -1, 0, 1, -1]) / 1000
    gains = {"random": 0, "ahead": 0.03 + noise, "furthest": 0.05 + noise, "lucky": 0.08 + 200 * noise}
    section = summary({label: (random + gain).tolist() for label, gain in gains.items()})
    best, reason = choose(section, is_decided=True)
    assert best.label == "furthest" and "by 5.00 ± 0.12 points" in reason and "not tested against them" in reason


def test_a_short_budget_runs_the_cheapest_first_on_the_whole_stream_and_says_what_is_lacking(monkeypatch, no_report):
    def seconds(run):
        return {"slda": 0.1, "ncm": 0.2}.get(run.spec.method, 600 if run.spec.preset else 60)

    monkeypatch.setattr(race, "estimated_seconds", seconds)
    monkeypatch.setattr(Runner, "is_out_of_time", property(lambda _: len(list(Path("out/runs").iterdir())) >= 11))
    np.savez("table.npz", x=X, y=Y)
    printed = " ".join(
        succeed("recommend", "--data", "table.npz", "--budget", "1m", "--jobs", 1, "--out", "out").out.split()
    )
    records = replaybench.load_results("out")
    assert Counter(record["method"] for record in records) == {"slda": 5, "ncm": 5, "replay": 1}
    assert {record["samples_per_task"] for record in records} == {"all"}
    [random] = [record for record in records if record["select"] == "random"]
    assert "Undecided. For now, start from random." in printed and "Use " not in printed
    assert f"random {100 * random['steady_accuracy']:.1f}% (in tuning); slda" in printed
    # Eleven runs of the preset, and of two scores, with a quarter added.
    assert "No run finished for preset best, entropy:hard, bald:hard." in printed
    assert "budget of about 3h" in printed


def test_a_race_that_is_repeated_carries_on_to_the_advice_of_an_unbroken_one(monkeypatch, no_report):
    def advice(out):
        return replaybench.recommend("margin", **TINY_SETTINGS, jobs=1, out=out)

    with monkeypatch.context() as short:
        short.setattr(Runner, "is_out_of_time", property(lambda _: len(list(Path("out/runs").iterdir())) >= 13))
        assert not advice("out")["decided"]
    carried_on, whole = advice("out"), advice("whole")
    assert carried_on["decided"] and carried_on["settings"] == whole["settings"]
    assert {path.name for path in Path("out/runs").iterdir()} == {path.name for path in Path("whole/runs").iterdir()}


def test_replay_is_called_needless_only_if_no_arm_with_replay_may_be_ahead():
    from analysis.synthetic import summary

    random, noise = np.array([0.6, 0.61, 0.62, 0.6, 0.61]), np.array([1, -1, 0, 1, -1]) / 1000

    def verdict(preset):
        arms = {"random": random.tolist(), "slda": [0.9] * 5, "ncm": [0.8] * 5, "preset best": preset.tolist()}
        best, reason = choose(summary(arms), is_decided=True)
        return best.label, "You do not need replay" in reason

    assert verdict(0.85 + noise) == verdict(0.902 + noise) == ("slda", True)
    assert verdict(0.89 + 30 * noise) == ("slda", False)
    assert verdict(0.92 + noise) == ("preset best", False)


def test_a_race_on_features_can_choose_no_replay_and_prints_a_classifier(monkeypatch, no_report):
    monkeypatch.setattr(recommendation, "_LR_FACTORS", (1, 0.3))
    monkeypatch.setattr(recommendation, "shortlist", lambda run: ["entropy:hard"])
    classes = np.arange(600) % 20
    points = (np.random.default_rng(0).normal(size=(600, 20)) + 8 * np.eye(20)[classes]).astype(np.float32)
    np.savez("it's.npz", x=points, y=classes)
    settings = {"data": "it's.npz", "tasks": 2, "memory": 10, "batch": 300, "lr": 0.001}
    advice = replaybench.recommend(**settings, jobs=1, out="out")
    assert advice["choice"] in ("slda", "ncm") and "You do not need replay" in advice["reason"]
    assert "IncrementalClassifier scores 100.0%" in advice["reason"]
    assert replaybench.run(**advice["settings"])["metrics"]["accuracy"] > 0.95

    flags = [f"--set={name}={value}" for name, value in settings.items()]
    printed = succeed("recommend", *flags, "--jobs", 1, "--out", "out").out
    exec(printed[printed.index("from replaybench") :], {})
    assert replaybench.IncrementalClassifier.load("classifier").score(points, classes.astype(str)) > 0.95


def test_the_classifier_is_advised_only_where_it_takes_the_samples_and_keeps_up():
    from analysis.synthetic import summary

    def raced(data, **more):
        return Designer().run_for({"data": data, "method": "ncm", "evaluate_on": "validation", **more})

    rows = [f"{a},{b if b > -1 else ''},{'uv'[int(c > 0)]},{d},{y}" for (a, b, c, d), y in zip(X, Y, strict=True)]
    Path("table.csv").write_text("\n".join(["a,gapped,kind,d,label", *rows]))
    assert classifier_takes(raced("table.csv", drop_columns="gapped,kind"))
    assert not classifier_takes(raced("table.csv", drop_columns="kind", missing="fill"))
    assert not classifier_takes(raced("table.csv", drop_columns="gapped", categories="one-hot"))
    ncm = summary({"random": [0.5] * 5, "ncm": [0.9] * 5}).arms[1]
    keeps_up, finding = checked_against(ncm, raced((X - 5 * np.eye(4, dtype=np.float32)[Y], Y)))
    assert not keeps_up and finding.endswith("ncm 90.0%, so deploy ncm.")


def test_regression_races_only_what_needs_no_classes():
    data = X, X[:, 0].copy(), Y % 2
    plain = Designer().run_for({"data": data, "target": "regression"})
    assert list(recommendation._recipes(plain)) == ["random, averaged weights"]
    for select in recommendation.shortlist(plain):
        assert replaybench.run(data=data, target="regression", select=select, samples_per_task=20)["metrics"]["loss"]
    assert replaybench.recommend(data=data, target="regression", budget=0)["choice"] == "random"
