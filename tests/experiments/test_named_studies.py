import pytest

from replaybench.experiments.study import open_study
from replaybench.experiments.study_file import named_studies
from replaybench.running.execution import Execution


@pytest.mark.parametrize("name", named_studies())
def test_every_published_figure_belongs_to_an_arm(name):
    for outline in open_study(name, {}).outlines:
        assert len(outline.arms) > 1 or outline.paper
        assert outline.paper.keys() <= outline.arms.keys()
        assert all(0 < value < 1 for figures in outline.paper.values() for value in figures.values())


@pytest.mark.parametrize("name", named_studies())
def test_the_quick_scale_needs_no_download_and_passes_the_checks(name, tmp_path):
    small = {"per_configuration": 10, "image_size": 20} if name.startswith("raven") else {}
    design = open_study(name, small, quick=True).checked_design(Execution(tmp_path))
    assert len({(run.dataset.checksum, run.spec.samples_per_task) for run in design.runs()}) == 1
    assert {run.spec.data for run in design.runs()} <= {"mnist-5k", "raven-generated"}


@pytest.mark.parametrize("name", ["raven-baselines", "raven-policies", "raven-replay-size"])
def test_the_published_raven_scale_is_the_papers(name, real_data):
    design = open_study(name, {"root": str(real_data / "raven-sample")}).design()
    specs = [run.spec for run in design.runs()]
    assert {(spec.model, spec.optimizer, spec.lr) for spec in specs} == {("rel-base", "adam", 3e-4)}
    assert {(spec.batch, spec.base_epochs) for spec in specs if spec.method == "replay"} == {(1, 50)}
    assert {(spec.batch, spec.epochs, spec.patience) for spec in specs if spec.method == "offline"} == {(32, 250, 10)}
    assert len({run.tasks[0].name for run in design.runs()}) == 3


def test_every_published_row_can_run_and_those_with_an_aim_come_first():
    study = open_study("published", {"data": "mnist-5k", "samples_per_task": "all", "test_per_task": 100})
    assert all(outline.paper.keys() == outline.arms.keys() for outline in study.outlines)
    has_aim = [section.title.endswith("with an aim") for section in study.design().sections]
    assert has_aim == sorted(has_aim, reverse=True) and has_aim[0]
