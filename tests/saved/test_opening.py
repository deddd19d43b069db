import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from saved.reloading import assert_as_reported, images, trained
from streams import result_of
from torch import nn

from replaybench import Method, ReplayBenchError, load_model

HERE = Path(__file__).parent
X, Y = images(80, 2)
ARRAYS = {"data": {"train": images(80, 1), "test": (X, Y)}, "tasks": 2}


def build(input_shape, n_classes, width=8, activation=nn.ReLU):
    return nn.Sequential(nn.Flatten(), nn.Linear(360, width), activation(), nn.Linear(width, n_classes))


def test_a_new_process_needs_neither_the_data_nor_the_cache(tmp_path):
    result = result_of(**ARRAYS, method="slda", out=tmp_path / "out", save_model=True)
    shutil.move(tmp_path / "out" / "files" / result["id"], tmp_path / "model")
    np.save(tmp_path / "x.npy", X)
    code = "import numpy, replaybench; print(*replaybench.load_model('model').predict(numpy.load('x.npy')))"
    environment = os.environ | {"REPLAYBENCH_CACHE": str(tmp_path / "cache")}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert_as_reported(result, np.array(printed.split()), Y)
    assert not (tmp_path / "cache").exists()


def test_one_of_several_runs_must_be_chosen(tmp_path):
    with pytest.raises(ReplayBenchError, match="holds no saved model"):
        load_model(tmp_path)
    first = result_of(**ARRAYS, method="ncm", seed=1, out=tmp_path, save_model=True)
    assert load_model(tmp_path).folder.name == first["id"]
    result_of(**ARRAYS, method="ncm", seed=10, out=tmp_path)
    assert load_model(tmp_path, "ncm-seed1").folder.name == first["id"]
    for run, message in ((None, "holds 2 runs"), ("ncm-seed10", "saved no model"), ("mir", "holds no run 'mir'")):
        with pytest.raises(ReplayBenchError, match=message):
            load_model(tmp_path, run)


def test_a_users_network_needs_the_builder_that_it_had(tmp_path):
    result, model = trained(tmp_path, {"model": build}, **ARRAYS, model=build, width=12)
    assert_as_reported(result, model.predict(X), Y)
    for builder, message in (
        (None, r"give it as load_model\(\.\.\., model=build\)"),
        (lambda shape, classes: build(shape, classes, 13), "weights do not fit"),
        (lambda shape, classes: build(shape, classes, 12, nn.Tanh), "does not give the outputs"),
    ):
        with pytest.raises(ReplayBenchError, match=message):
            load_model(tmp_path, model=builder)


def test_a_method_that_predicts_is_needed_and_gets_its_state_back(tmp_path):
    path = HERE.parents[1] / "examples" / "own_prediction.py"
    method = runpy.run_path(os.fspath(path))["Exemplars"]
    result, model = trained(tmp_path, {"method": method}, **ARRAYS, model="mlp", method=f"{path}:Exemplars")
    assert_as_reported(result, model.predict(X), Y)
    with pytest.raises(ReplayBenchError, match="method=Exemplars"):
        load_model(tmp_path)


class Scaled(Method):
    """It changes what the model computes in a way that no weight holds."""

    def end_task(self, task):
        self.model.head.register_forward_hook(lambda layer, inputs, output: 2 * output)


def test_a_change_that_was_not_saved_is_noticed(tmp_path):
    with pytest.raises(ReplayBenchError, match="does not give the outputs"):
        trained(tmp_path, **ARRAYS, model="mlp", method=Scaled)


def test_a_model_of_format_1_predicts_as_it_did():
    stored = json.loads((HERE / "format1" / "predictions.json").read_text())
    model = load_model(HERE / "format1")
    assert model.predict(stored["rows"]).tolist() == stored["classes"]
    np.testing.assert_allclose(model.scores(stored["rows"]), stored["scores"], rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.json", lambda old: old.replace(b'"format": 1', b'"format": 2'), "needs a newer replaybench"),
        ("model.json", lambda old: old[:100], "model.json: corrupt"),
        ("model.pt", lambda old: old[:700] + bytes([old[700] ^ 1]) + old[701:], "model.pt: is damaged"),
    ],
)
def test_damaged_and_newer_files_are_refused(tmp_path, name, change, message):
    folder = shutil.copytree(HERE / "format1", tmp_path / "model")
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(ReplayBenchError, match=message):
        load_model(folder)


def test_bare_weights_are_refused_until_the_run_is_repeated(tmp_path):
    settings = {**ARRAYS, "method": "ncm", "out": tmp_path, "save_model": True}
    result = result_of(**settings)
    folder, stored = tmp_path / "files" / result["id"], tmp_path / "runs" / f"{result['id']}.json"
    stored.write_text(json.dumps(result | {"files": {"model.pt": result["files"]["model.pt"]}}))
    (folder / "model.json").unlink()
    for path in (tmp_path, folder / "model.pt"):
        with pytest.raises(ReplayBenchError, match="as earlier releases saved them"):
            load_model(path)
    assert set(torch.load(folder / "model.pt", weights_only=True)) == {"counts", "sums"}
    assert_as_reported(result_of(**settings), load_model(tmp_path).predict(X), Y)
