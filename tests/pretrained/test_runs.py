import shutil

import numpy as np
import pytest
import torch
from internals import comparable, resumed_after_every_step, run_for
from streams import result_of
from transformers import AutoModelForCausalLM

from replaybench import ReplayBenchError
from replaybench.running.result import execute
from replaybench.training.checkpoints import Checkpoints

QUESTIONS = [f"{word} " * (1 + number % 4) for word in ("card", "money", "the", "my") for number in range(10)]
CLASSES = np.arange(4).repeat(10)


@pytest.fixture
def language(gpt, tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).write_text(" ".join(f"{name} {number}" for number in range(150)), encoding="utf-8")
    sizes = {"max_tokens": 8, "batch": 4, "samples_per_task": 8, "test_per_task": 5}
    return {"data": f"{tmp_path / 'old'},{tmp_path / 'new'}", "model": f"hf:{gpt}", "target": "next-token", **sizes}


def test_a_known_tasks_loss_is_transformers_own_per_token(gpt, language):
    run = run_for(**language, pretrained_tasks=1)
    tokens = torch.from_numpy(run.dataset.take(run.tasks[0].test)).long()
    expected = AutoModelForCausalLM.from_pretrained(gpt)(tokens, labels=tokens).loss.item()
    assert execute(run, Checkpoints()).result["loss_matrix"][0][0] == pytest.approx(expected, rel=1e-5)


def test_a_language_model_under_lora_resumes_bit_for_bit(language, tmp_path):
    run = run_for(**language, adapter="lora", select="mir")
    expected = execute(run, Checkpoints(), save_model=True)
    assert sum(expected.result["replay"]["by_class"]) == 2
    assert comparable(resumed_after_every_step(run, tmp_path)) == comparable(expected)


def test_what_cannot_work_on_sequences_is_refused(language):
    for settings in ({"select": "kmeans"}, {"select": "entropy"}, {"loss": "der++"}, {"control": "compute-matched"}):
        with pytest.raises(ReplayBenchError, match=r"feature vector|class probabilities|every token|several|fixed"):
            run_for(**language | {"select": "loss"} | settings)


def test_a_text_classifier_is_known_by_its_revision_and_predicts_by_class_means(bert, tmp_path):
    settings = {"data": (QUESTIONS, CLASSES), "predict": "ncm", "select": "bald"}
    moved = shutil.copytree(bert, tmp_path / "moved")
    result = result_of(model=f"hf:{bert}", **settings)
    assert result["status"] == "finished"
    assert result["id"] == run_for(model=f"hf:{moved}", **settings).id
    assert result["id"] != run_for(model=f"hf:{moved}", adapter="lora", **settings).id
