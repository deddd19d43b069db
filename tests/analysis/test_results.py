import json
import math
import subprocess
import sys

import pytest
from analysis.synthetic import by_id, result, write_folder

from replaybench import load_results
from replaybench.analysis.results import DamagedResult, read_result, read_results
from replaybench.errors import ReplayBenchError


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b"\xff\x00\xfe", "not valid JSON"),
        (b"[]", "should be an object"),
        ({"format": "1"}, "format"),
        ({"status": "running"}, "status"),
        ({"spec": {}}, r"spec\.seed"),
        ({"metrics": {}}, "lacks accuracy"),
        ({"metrics": {"accuracy": math.nan, "forgetting": 0}}, r"metrics\.accuracy"),
        ({"metrics": {"accuracy": "0.5", "forgetting": 0}}, r"metrics\.accuracy"),
        ({"accuracy_matrix": [[0.5, 0.5]]}, "not 2 x 2"),
        ({"accuracy_matrix": [[50, 50], [50, 50]]}, "accuracy_matrix"),
        ({"replay": result()["replay"] | {"by_class": [1]}}, "one count per class"),
        ({"replay": result()["replay"] | {"evenness": 7.0}}, r"replay\.evenness"),
        ({"metrics": result()["metrics"] | {"accuracy": 0.81}}, r"metrics\.accuracy does not agree"),
        ({"metrics": result()["metrics"] | {"forgetting": -0.1}}, r"metrics\.forgetting does not agree"),
        ({"metrics": result()["metrics"] | {"anytime_accuracy": 0.5}}, r"metrics\.anytime_accuracy does not agree"),
        ({"metrics": result()["metrics"] | {"steady_accuracy": 80.0}}, r"metrics\.steady_accuracy cannot be 80"),
        ({"metrics": result()["metrics"] | {"omega": -1.0}}, r"metrics\.omega cannot be -1"),
        ({"curve": result(accuracy=0.3)["curve"]}, "curve does not agree"),
        ({"curve": result(tasks=3)["curve"]}, "curve does not follow"),
        ({"status": "diverged"}, "diverged, yet has metrics"),
        ({"format": 0}, "format"),
    ],
)
def test_a_damaged_result_is_named_with_its_cause(tmp_path, content, cause):
    path = tmp_path / "broken.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(result() | content).encode())
    with pytest.raises(DamagedResult, match=rf"broken\.json.*{cause}"):
        read_result(path)


def test_a_damaged_result_is_left_out_with_a_warning(tmp_path, caplog):
    results = by_id([result(seed=0), result(seed=1, accuracy=None)])
    write_folder(tmp_path, None, results)
    (tmp_path / "runs" / "cut.json").write_text('{"format": 1')
    assert read_results(tmp_path) == results
    assert "cut.json" in caplog.text


def test_a_newer_format_is_not_mistaken_for_damage(tmp_path):
    write_folder(tmp_path, None, by_id([result() | {"format": 4}]))
    with pytest.raises(ReplayBenchError, match="upgrade") as caught:
        read_results(tmp_path)
    assert not isinstance(caught.value, DamagedResult)


def test_results_load_into_pandas(tmp_path):
    pandas = pytest.importorskip("pandas")
    write_folder(tmp_path, None, by_id([result("mir", 0, 0.5), result("mir", 1, 0.7), result("mir", 2, None)]))
    frame = pandas.DataFrame(load_results(str(tmp_path)))
    assert frame.groupby("select").accuracy.mean()["mir"] == pytest.approx(0.6)
    assert frame[["seed", "status", "train_s"]].values.tolist()[1:] == [[1, "finished", 3], [2, "diverged", 4]]
    with pytest.raises(ReplayBenchError, match="no runs folder"):
        load_results(tmp_path / "elsewhere")


def test_reading_results_and_plans_loads_no_heavy_library():
    code = "import sys, replaybench.analysis.plan; print({'scipy', 'matplotlib', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
