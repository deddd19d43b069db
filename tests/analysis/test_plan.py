import pytest
from analysis.synthetic import by_id, comparison, result, write_folder

from replaybench.analysis.inferred_plan import plan_from_results
from replaybench.analysis.plan import read_plan
from replaybench.errors import ReplayBenchError


def sections(*runs):
    return plan_from_results(by_id(runs)).sections


def sizes(section):
    return {arm.label: len(arm.runs) for arm in section.arms}


def test_a_plan_is_read_back_or_absent(tmp_path):
    assert read_plan(tmp_path) is None
    plan, results = comparison({"random": [0.5], "mir": [0.6], ("mir", "placebo"): [0.5]})
    assert read_plan(write_folder(tmp_path, plan, results)) == plan


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("{", "", "not valid JSON"),
        ('"format":3', '"format":4', "upgrade"),
        ('"baseline":"random"', '"baseline":"gone"', "no strategy is labelled 'gone'"),
        ('"label":"mir"', '"label":"random"', "two arms"),
    ],
)
def test_a_bad_plan_is_refused(tmp_path, old, new, cause):
    plan, _ = comparison({"random": [0.5], "mir": [0.6]})
    (tmp_path / "plan.json").write_text(plan.model_dump_json().replace(old, new))
    with pytest.raises(ReplayBenchError, match=rf"plan\.json.*{cause}"):
        read_plan(tmp_path)


def test_only_seeds_are_pooled():
    (section,) = sections(
        result("mir", 0),
        result("mir", 1, root="/another/machine"),
        result("mir", 2, lr=0.5),
        result("mir", 3, a_later_setting=True),
        result("mine.py:score", 0, code={"select": "a" * 64}),
        result("mine.py:score", 1, code={"select": "b" * 64}),
        result(None, method="finetune", memory=None),
        result("random", method="generative"),
        result("mir", method="generative"),
        result("grasp", preset="best", lr=0.3),
        result("random"),
    )
    assert section.baseline == section.arms[0].label == "random"
    assert sizes(section) == {
        "random": 1,
        "mir": 2,
        "mir, lr=0.5": 1,
        "mir, a_later_setting=True": 1,
        "mine.py:score, select code=aaaaaaaaaaaa": 1,
        "mine.py:score, select code=bbbbbbbbbbbb": 1,
        "finetune": 1,
        "generative": 1,
        "generative, mir": 1,
        "preset best": 1,
    }


def test_different_problems_get_different_sections():
    edited = result(seed=1)
    edited["data"]["checksum"] = "edited"
    found = sections(result(), edited, result(evaluate_on="validation"), result(tasks=4), result("mir", data="other"))
    assert len({section.title for section in found}) == 5
    assert [section.baseline for section in found] == [None] + ["random"] * 4


def test_a_method_without_an_order_stays_beside_the_shuffled_runs():
    (section,) = sections(result(order="shuffled"), result(None, method="offline", order=None))
    assert (section.baseline, len(section.arms)) == ("random", 2)


def test_results_of_a_release_that_had_fewer_settings_are_pooled_with_later_ones():
    later = {"precision": "float32", "replay_share": "off", "pretrained_tasks": 0, "epochs": 1}
    earlier = result(epochs=None), result("mir", epochs=None)
    (section,) = sections(*earlier, result(seed=1, **later), result("mir", control="placebo", **later))
    assert sizes(section) == {"random": 2, "mir": 1, "mir, placebo": 1} and section.arms[2].explains == "mir"


def test_the_baseline_is_the_random_arm_most_like_the_others():
    runs = [result("random", memory=100), result("random", memory=200), result("mir", memory=200)]
    (section,) = sections(*runs)
    assert section.arms[0].runs == [runs[1]["id"]]
    assert set(sizes(section)) == {"random, memory=200", "random, memory=100", "mir, memory=200"}


@pytest.mark.parametrize("improved", [{"loss": "er-ace"}, {"preset": "best"}])
@pytest.mark.parametrize("name", ["a", "z"])
def test_plain_random_replay_is_the_baseline_of_an_improved_one(improved, name):
    plain = result(loss="ce") | {"id": name}
    (section,) = sections(plain, result(**{"loss": "ce"} | improved))
    assert section.arms[0].runs == [name]


def test_a_control_is_attached_to_its_strategy():
    (section,) = sections(result(), result("mir"), result("mir", lr=1), result("mir", lr=1, control="placebo"))
    assert [(arm.explains, arm.control) for arm in section.arms if arm.control] == [("mir, lr=1", "placebo")]


def test_a_seed_that_was_run_twice_is_not_two_seeds():
    (section,) = sections(result(seed=0), result(seed=1), result(seed=0) | {"id": "z"})
    assert sizes(section) == {"random": 2, "random (repeat 2)": 1}
