"""format2/ holds a plan of format 2, its study file, results with items, and one of `judge`. Never rewrite them."""

import json
from pathlib import Path

import pytest
import torch

import replaybench
from replaybench.analysis.plan import read_plan
from replaybench.analysis.results import DamagedResult, read_result, read_results
from replaybench.analysis.summary import summarise
from replaybench.experiments.study import open_study

FILES = Path(__file__).with_name("format2")


def test_the_plan_and_the_items_still_give_the_same_interval():
    small, large = summarise(read_plan(FILES), read_results(FILES))
    assert (str(small.sweep), str(large.sweep), small.metric.name) == ("memory=12", "memory=50", "anytime_accuracy")
    assert small.differences["Margin, hard"].mean == pytest.approx(0.00625)
    assert small.baseline.estimates["anytime_accuracy"].items.error == pytest.approx(0.0419175, rel=1e-5)


def test_the_study_file_still_means_the_same_trials(monkeypatch):
    # The file names the CPU, which is in an id only where `auto` is something else.
    monkeypatch.setattr("replaybench.training.run.device_of", lambda name: torch.device("cuda"))
    assert open_study(FILES / "study.toml", {}).design().plan("").trial_ids() == read_plan(FILES).trial_ids()


def test_a_result_of_judge_still_opens():
    [record] = [record for record in replaybench.load_results(FILES) if "arm" in record]
    assert (record["arm"], record["shrink"], record["loss"]) == ("mine", 0.5, 0.054781640189363184)


@pytest.mark.parametrize(
    ("change", "cause", "is_damage"),
    [
        ({"accuracy_matrix": [[1, 1], [1, 1]]}, "does not agree", True),
        ({"items": {"format": 1}}, "cannot be decoded", True),
        ({"items": {"format": 3}}, "upgrade", False),
    ],
)
def test_items_that_cannot_be_trusted_are_refused(tmp_path, change, cause, is_damage):
    stored = read_result(next(FILES.glob("runs/random-*")))
    (tmp_path / "run.json").write_text(json.dumps(stored | change))
    with pytest.raises(replaybench.ReplayBenchError, match=cause) as caught:
        read_result(tmp_path / "run.json")
    assert isinstance(caught.value, DamagedResult) == is_damage
