"""Defaults and parts can be corrected, and what commit f697900 stored in f697900/ still opens. Never rewrite it."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import replaybench
from replaybench.analysis.identity import ORIGINAL
from replaybench.analysis.inferred_plan import plan_from_results
from replaybench.analysis.packs import read_pack
from replaybench.analysis.plan import read_plan
from replaybench.analysis.report import write_report
from replaybench.analysis.results import read_results
from replaybench.analysis.summary import summarise
from replaybench.experiments.study import open_study
from replaybench.spec import Scope, Spec, settings_in

pytestmark = pytest.mark.usefixtures("here")
FILES = Path(__file__).with_name("f697900")
SMALL = {"samples_per_task": 40, "test_per_task": 20, "tasks": 2, "memory": 20}
SEEDS = {"seeds": 2, "jobs": 1}


def test_every_setting_has_an_original_value_and_the_table_only_grows():
    assert ORIGINAL.keys() == Spec.model_fields.keys() - set(settings_in(Scope.READING))
    first = json.dumps(list(ORIGINAL.items())[:81])  # New settings go at the end.
    assert hashlib.sha256(first.encode()).hexdigest()[:12] == "981f3077b6ad"


def test_a_changed_default_gives_new_runs_and_the_old_value_finds_the_old_ones(monkeypatch):
    before = replaybench.run(**SMALL, out="out")
    monkeypatch.setattr(Spec.model_fields["lr"], "default", 0.05)
    Spec.model_rebuild(force=True)
    try:
        after, asked = replaybench.run(**SMALL, out="out"), replaybench.run(**SMALL, lr=0.1, out="out")
    finally:
        monkeypatch.undo()
        Spec.model_rebuild(force=True)
    assert after["spec"]["lr"] == 0.05 and after["id"] != before["id"]
    assert asked == before


def test_auto_and_the_device_that_it_chooses_are_one_run():
    automatic = replaybench.run(**SMALL, out="out")
    assert replaybench.run(**SMALL, device=automatic["versions"]["device"], out="out") == automatic


def test_the_old_steady_figure_keeps_its_value_and_its_verdict_under_another_name():
    stored = [json.loads(path.read_text()) for path in sorted(FILES.glob("steady/runs/*.json"))]
    records = replaybench.load_results(FILES / "steady")
    assert [record["averaged_weights_accuracy"] for record in records] == [
        run["metrics"]["steady_accuracy"] for run in stored
    ]
    assert not any("steady_accuracy" in record for record in records)
    [section] = summarise(read_plan(FILES / "steady"), read_results(FILES / "steady"))
    assert section.metric.name == "averaged_weights_accuracy" and section.differences["entropy:hard"].items
    page = write_report(shutil.copytree(FILES / "steady", "out")).read_text(encoding="utf-8")
    assert "Verdict on accuracy of averaged weights" in page


def test_a_pack_of_losses_and_its_tuning_still_open():
    pack = read_pack(FILES / "losses.jsonl.xz")
    [section] = summarise(pack.plan, pack.results)
    assert section.metric.name == "averaged_weights_loss"
    assert [arm.search.chosen.settings for arm in section.arms] == [{"lr": 0.03}, {"lr": 0.01}]
    assert all(run["data"]["notes"] is not None and len(run["loss_matrix"]) == 2 for run in pack.results.values())


def test_a_users_own_number_is_not_renamed():
    [section] = summarise(read_plan(FILES / "judged"), read_results(FILES / "judged"))
    assert (section.metric.name, section.differences["mine"].mean) == ("steady_accuracy", pytest.approx(0.1))


@pytest.mark.usefixtures("no_report")
def test_old_results_are_reused_unless_they_lack_the_verdicts_metric(trained):
    shutil.copytree(FILES / "steady", "out")
    replaybench.compare(["entropy"], **SMALL, **SEEDS, out="out")
    assert not trained
    records = replaybench.compare(["entropy"], **SMALL, **SEEDS, metric="steady", out="out")
    assert len(trained) == 4 and all("steady_accuracy" in record for record in records)
    assert replaybench.load_results("out/earlier/replaced-1") == replaybench.load_results(FILES / "steady")
    with pytest.raises(replaybench.ReplayBenchError, match="only results of earlier releases"):
        replaybench.compare(["entropy"], **SMALL, metric="averaged_weights_accuracy")


@pytest.mark.usefixtures("no_report")
def test_a_corrected_parts_old_results_are_neither_reused_nor_paired_with_new_ones():
    shutil.copytree(FILES / "er-ace", "out")
    old = read_results("out").keys()
    new = {record["id"] for record in replaybench.compare(["random"], loss="er-ace", **SMALL, **SEEDS, out="out")}
    sections = plan_from_results(read_results("out")).sections
    assert [(section.title, {run for arm in section.arms for run in arm.runs}) for section in sections] == [
        ("mnist-5k", new),
        ("mnist-5k, er-ace at revision 0", old),
    ]
    assert not new & old


def test_a_run_that_is_repeated_with_the_same_figures_leaves_no_copy():
    replaybench.run(**SMALL, out="out")
    assert replaybench.run(**SMALL, out="out", save_model=True)["files"]
    assert not Path("out/earlier").exists()


@pytest.mark.usefixtures("no_report")
def test_a_study_file_with_the_last_releases_names_still_runs():
    records = replaybench.study(FILES / "renamed.toml", jobs=1)
    assert [(record["method"], record["loss"], record["preset"]) for record in records] == [
        ("er-ace", "er-ace", None),
        ("replay", "er-ace", None),
        ("der++", "der++", None),
        ("mir", "ce", None),
    ]


def test_the_last_releases_study_of_the_authors_forms_keeps_every_arm():
    sections = open_study(FILES / "authors.toml", {"data": "mnist-5k", "samples_per_task": 40}).design().sections
    assert [len(section.arms) for section in sections] == [3, 2, 2, 3, 3, 3]
    published = [arm.run.spec.method for section in sections for arm in section.arms if arm.label == "published"]
    assert published == ["er-ace", "mir", "der++", "aser", "scr", "gdumb"]


def test_a_grid_may_mix_old_presets_with_current_ones_and_name_them_as_it_did():
    Path("old.toml").write_text("baseline = 'preset mir-published'\ngrid.preset = ['best', 'mir-published']")
    [section] = open_study("old.toml", SMALL).design().sections
    assert section.baseline == "preset mir-published"
    assert [(arm.run.spec.preset, arm.run.spec.method) for arm in section.arms] == [("best", "replay"), (None, "mir")]
