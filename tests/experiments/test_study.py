import json
from pathlib import Path

import numpy as np
import pytest
from experiments.commands import TINY, command, stored, succeed

from replaybench.errors import ReplayBenchError
from replaybench.experiments.procedure import procedure_from
from replaybench.experiments.study import open_study
from replaybench.experiments.study_file import read_study
from replaybench.running.execution import Execution

pytestmark = pytest.mark.usefixtures("no_report", "here")
GRID = "[grid]\nselect = ['random', 'mir']\n"
SECTIONS = f"""
seeds = 4
settings = {{ lr = 0.05, epochs = 2 }}
quick = {{ seeds = 1, settings = {{ memory = 20 }} }}
{GRID}
[[section]]
title = "Small"
paper.mir = {{ accuracy = 0.9 }}

[[section]]
title = "Small and offline"
seeds = [7]
settings = {{ lr = 0.2 }}
grid.method = ["replay", "offline"]
quick = false
"""


def written(text, name="study.toml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


def designed(text, overrides=(), name="study.toml", **options):
    return open_study(written(text, name), dict(overrides), **options).checked_design(Execution(Path("out")))


def outline(design):
    return {section.title: [arm.label for arm in section.arms] for section in design.sections}


def test_each_other_setting_gets_a_section_with_its_own_baseline():
    design = designed("seeds = [3, 5]\n[grid]\nselect = ['entropy', 'random']\nmemory = [20, 40]")
    assert outline(design) == {f"mnist-5k, memory={n}": ["entropy:hard", "random"] for n in (20, 40)}
    assert [section.baseline for section in design.sections] == ["random", "random"]
    assert [(run.spec.memory, run.spec.select, run.spec.seed) for run in design.runs()] == [
        (memory, select, seed) for memory in (20, 40) for select in ("entropy:hard", "random") for seed in (3, 5)
    ]


def test_arms_with_the_same_settings_share_their_runs_and_are_called_identical():
    study = written("seeds = 2\narm = [{ label = 'plain' }, { label = 'random', settings.select = 'random' }]")
    ended = succeed("study", study, *TINY, "--out", "out")
    assert "the arms plain and random have the same settings" in ended.err
    assert "undecided: identical" in ended.out
    assert len(stored("out")) == 2


def test_without_contenders_the_settings_are_the_arms_but_problems_stay_apart():
    design = designed("baseline = 'lr=0.2'\n[grid]\nlr = [0.1, 0.2]\ntasks = [2, 5]")
    assert outline(design) == {f"mnist-5k, tasks={n}": ["lr=0.1", "lr=0.2"] for n in (2, 5)}
    assert design.sections[0].baseline == "lr=0.2" and len(design.runs()) == 40


def test_arms_join_the_grid_and_shared_settings_reach_those_that_can_use_them():
    design = designed(f"settings.memory = 30\n{GRID}[[arm]]\nlabel = 'no replay'\nsettings.method = 'finetune'")
    memories = {arm.label: arm.run.settings["memory"] for arm in design.sections[0].arms}
    assert memories == {"random": 30, "mir": 30, "no replay": None}


def test_sections_inherit_and_the_caller_wins():
    design = designed(SECTIONS)
    assert outline(design) == {"Small": ["random", "mir"], "Small and offline": ["random", "offline", "mir"]}
    assert [(s.seeds, s.arms[0].run.spec.lr) for s in design.sections] == [([0, 1, 2, 3], 0.05), ([7], 0.2)]
    assert design.plan("").sections[0].arms[1].paper == {"accuracy": 0.9} and not design.description
    changed = designed(SECTIONS, {"lr": "0.3"}, seeds=2)
    assert {(run.spec.lr, run.spec.seed) for run in changed.runs()} == {(0.3, 0), (0.3, 1)}
    assert "changes lr, so its figures are not comparable" in changed.description


def test_quick_and_only_leave_sections_out_with_the_settings_meant_for_them():
    quick = designed(SECTIONS, quick=True)
    assert [(run.spec.memory, run.spec.seed) for run in quick.runs()] == [(20, 0), (20, 0)]
    assert quick.title == "study (quick)" and "not comparable" in quick.description
    assert list(outline(designed(SECTIONS, only="small"))) == ["Small"]
    assert list(outline(designed(SECTIONS, only="offl"))) == ["Small and offline"]
    with pytest.raises(ReplayBenchError, match="patience has no effect"):
        designed(SECTIONS, {"patience": 3}, only="small")


def test_a_file_can_tune_sweep_and_label_and_the_caller_wins():
    text = f"seeds = 'auto'\nmetric = 'steady'\nwithin = 2\nbounds = true\n{GRID}tasks = [2, 5]\n"
    text += "[tune]\nlr = [0.1, 0.2]\n[sweep]\nmemory = [20, 40]\n[labels]\nmir = 'MIR'"
    tables = designed(text, procedure=procedure_from(within=0)).plan("").tables()
    assert [[str(section.sweep) for section in table] for table in tables] == [["memory=20", "memory=40"]] * 2
    section = tables[1][1]
    assert section.title == "mnist-5k, tasks=5, memory=40"
    assert (section.metric, section.within, section.sequential) == ("steady_accuracy", 0, True)
    assert [(arm.label, arm.bound, len(arm.tuning.trials)) for arm in section.arms] == [
        (label, label in ("finetune", "offline"), 2) for label in ("random", "MIR", "finetune", "offline")
    ]


def test_paths_are_relative_to_the_file():
    written("def score(pool, view, rng):\n    return view.losses(pool)\n", "deep/rule.py")
    np.savez("deep/own.npz", x=np.random.default_rng(0).random((80, 3)), y=np.arange(80) % 4)
    design = designed("settings.data = 'own.npz'\ngrid.select = ['random', 'rule.py:score']", name="deep/study.toml")
    assert outline(design) == {"own.npz": ["random", "rule.py:score"]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("seed = 3\n" + GRID, "seeds = 20"),
        ("titel = 'x'\n" + GRID, "unknown key 'titel'; did you mean 'title'?"),
        ("memory = 5\n" + GRID, "memory is a setting, so it belongs under [settings]"),
        (GRID + "memroy = [5]", "unknown setting 'memroy'; did you mean 'memory'?"),
        (GRID + "seeds = [1, 2]", "seeds go above the first table"),
        (GRID + "[settings]\nbaseline = 'mir'", "baseline is not a setting"),
        (GRID + "memory = 5", "grid.memory"),
        (GRID + "memory = []", "grid.memory must list one or more"),
        (GRID + "memory = [20, -1]", "study.toml: memory should be"),
        (GRID + "[settings]\nselect = 'mir'", "select is in both"),
        (GRID + "[quick]\nsed = 1", "unknown key 'sed'"),
        (GRID + "[[section]]\ntitle = 'a'\nsettings.lrr = 1", "unknown setting 'lrr'"),
        (GRID + "[[arm]]\nlabel = 'mir'", "two arms are called mir"),
        (GRID + "[[arm]]\nlabel = 'a'\nsettings.tasks = 2", "tasks changes the problem"),
        (GRID + "[[arm]]\nlabel = 'a'\nsettings.test_mask = 'task'", "test_mask changes the problem"),
        (GRID + "[[arm]]\nlabel = 'a'\nsettings.patience = 2", "patience has no effect"),
        (GRID + "[settings]\npatience = 2", "patience has no effect"),
        (GRID + "[settings]\ndata = 'mnst'", "unknown data set 'mnst'"),
        (GRID + "[settings]\ndata = 'absent.csv'", "absent.csv: no such file"),
        (GRID + "[paper]\nmirr = { accuracy = 0.5 }", "unknown arm 'mirr'"),
        (GRID + "[paper]\nmir = { acuracy = 0.5 }", "did you mean 'accuracy'?"),
        (GRID + "[paper]\nmir = { accuracy = 87 }", "should be a share such as 0.87"),
        ("baseline = 'mor'\n" + GRID, "unknown arm 'mor'"),
        ("seeds = 0\n" + GRID, "seeds should be"),
        ("seeds = [1, 1]\n" + GRID, "a seed is listed twice"),
        ("format = 2\nnew = 1", "has format 2"),
        ("[grid]\nselect = [random]", "line 2"),
        ("seeds =\u00a02\n" + GRID, r"'seeds =\xa02'"),
        ("seeds = '2'\n" + GRID, """seeds should be a count, a list of whole numbers or "auto", not '2'"""),
        ("metric = 'stedy'\n" + GRID, "study.toml: unknown metric 'stedy'; did you mean"),
        ("within = nan\n" + GRID, "within should be a number of 0 or more"),
        (GRID + "[tune]\nlr = [0.1]", "tune needs two or more different values of lr"),
        (GRID + "lr = [1, 2]\n[tune]\nlr = [0.1, 0.2]", "the study varies lr"),
        (GRID + "[settings]\nmemory = 5\n[sweep]\nmemory = [20, 40]", "memory is swept, so it cannot also be set"),
        (GRID + "[labels]\nmirr = 'MIR'", "unknown arm 'mirr'"),
        ("quick = true\n" + GRID, "quick should be a table, or false"),
        ("", "it has no [settings]"),
    ],
)
def test_a_bad_study_is_refused_even_in_a_dry_run(text, cause):
    ran = command("study", written(text), "--dry-run")
    assert ran.code == 1 and cause in ran.err and ran.err.count("\n") == 1


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")], ids=["bom", "utf-16", "cr"]
)
def test_a_study_saved_another_way_reads_the_same(here, encoding, newline):
    text = "title = 'Größe'" + SECTIONS
    (here / "plain.toml").write_bytes(text.encode())
    (here / "other.toml").write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_study(here / "other.toml") == read_study(here / "plain.toml")


def test_a_dry_run_lists_what_is_left_and_writes_nothing(here, trained):
    study = ("study", written(GRID), *TINY, "--out", "out", "--jobs", 1)
    assert "4 runs, 4 to do: about" in succeed(*study, "--seeds", 2, "--dry-run").out
    assert not trained and not (here / "out").exists()
    succeed(*study, "--seeds", 1)
    lines = succeed(*study, "--seeds", 3, "--dry-run").out.splitlines()
    assert [line.split()[:3] for line in lines if line.startswith("mir")] == [["mir", "3", "2"]]
    assert lines[-1].startswith("6 runs, 4 to do")


def test_a_dry_run_lists_a_section_whose_data_is_not_here(here):
    ran = succeed("study", written(f"settings = {{ data = 'openloris', root = '.' }}\n{GRID}"), "--dry-run")
    assert "openloris: no estimate, since" in ran.out and ran.out.splitlines()[-1].split() == ["mir", "10"]


def test_a_run_that_two_sections_share_is_counted_and_trained_once(here, trained):
    text = f"seeds = 1\n{GRID}[[section]]\ntitle = 'a'\n[[section]]\ntitle = 'b'\ngrid.select = ['random', 'margin']"
    lines = succeed("study", written(text), *TINY, "--dry-run").out.splitlines()
    assert [line.split()[1:3] for line in lines if line.startswith("random")] == [["1", "1"], ["1", "0"]]
    succeed("study", written(text), *TINY, "--out", "out", "--jobs", 1)
    plan = json.loads((here / "out" / "plan.json").read_text())
    planned = [run for section in plan["sections"] for arm in section["arms"] for run in arm["runs"]]
    assert len(planned) == 4 and sorted(set(planned)) == sorted(trained) == list(stored("out"))
