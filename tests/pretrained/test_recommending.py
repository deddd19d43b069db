import json
from pathlib import Path

import numpy as np
import pytest
import transformers
from experiments.commands import here, no_report, stored, succeed  # noqa: F401
from PIL import Image
from pretrained.chatting import ANSWERS, REQUESTS, chat_model, new_tokenizer

import replaybench
from replaybench.deploy import labelled_batches
from replaybench.experiments import classifier_check, language_race, recommendation
from replaybench.experiments.designer import Designer

pytestmark = pytest.mark.usefixtures("here")
ODD = 'it\'s "{new}" \\n.jsonl'


@pytest.fixture
def settings(gpt):
    for name, letters in ("old.txt", "abcd"), ("new.txt", "wxyz"):
        Path(name).write_text("".join(np.random.default_rng(0).choice(list(letters), 4000)))
    return {"data": "old.txt,new.txt", "model": f"hf:{gpt}", "target": "next-token", "max_tokens": 8}


@pytest.fixture
def short_race(monkeypatch):
    monkeypatch.setattr(language_race, "FEWEST_SEEDS", 1)
    monkeypatch.setattr(language_race, "_SHARES", (0.5, 0.0))


def advised(flags, **settings):
    """What the command says, on one line, and the code that it prints."""
    printed = succeed("recommend", *(f"--set={name}={value}" for name, value in settings.items()), *flags).out
    words, start, code = printed.partition("\n\nfrom replaybench")
    return " ".join(words.split()), start + code


def executed(code):
    exec(code, namespace := {})
    return namespace


def test_one_file_of_chats_needs_no_target_and_the_printed_call_is_the_one_that_was_measured(short_race):
    for part in chat_model(), new_tokenizer():
        part.save_pretrained("tuned-model")
    chats = ([{"from": "human", "value": f"0{n}1"}, {"from": "gpt", "value": "PIN_1"}] for n in range(10))
    Path(ODD).write_text("".join(json.dumps({"conversations": chat}) + "\n" for chat in chats))
    given = {"model": "hf:tuned-model", "data": ODD, "lr": 0.01, "batch": 3, "epochs": 10}
    words, code = advised(**given, flags=("--jobs", 1, "--out", "out"))
    runs = {record["arm"]: record for record in replaybench.load_results("out")}
    assert runs["no replay"]["percent_changed"] == 100 > 2 * runs["self-replay at 50%"]["percent_changed"]
    assert "Use self-replay at 50%." in words and "Without replay, 100.0% of the held-out answers changed" in words
    assert all(result["files_read"] == {} for result in stored("out").values())
    assert "How much to replay" in Path("out/report.html").read_text(encoding="utf-8")

    trainer = executed(code.replace("    lr=", "    seed=3000, lr="))["trainer"]
    assert trainer.evaluate()["eval_new_loss"] == runs["self-replay at 50%"]["new_loss"]
    writer = transformers.pipeline("text-generation", "tuned-model-2", max_new_tokens=5, do_sample=False)
    new, old = (writer([{"role": "user", "content": text}])[0]["generated_text"][-1] for text in ("031", REQUESTS[0]))
    assert new["content"] == "PIN_1" and old["content"] in {answer[:5] for answer in ANSWERS}


@pytest.mark.usefixtures("no_report")
def test_old_files_are_only_replayed_and_a_repeat_finds_its_runs_until_the_data_changes(settings, short_race):
    def advice():
        return replaybench.recommend("loss", **settings, samples_per_task=16, test_per_task=8, lr=0.05, jobs=1, out="o")

    first = advice()
    kept, plain, picky = first["arms"]
    assert (kept["strategy"], picky["strategy"]) == ("random at 50%", "loss:hard at 50%")
    assert kept["mean_old_loss_rise"] < 0 < plain["mean_old_loss_rise"]
    assert first["decided"] and first["choice"] == "random at 50%" and advice() == first
    assert replaybench.run(**first["settings"])["spec"].items() >= {"pretrained_tasks": 1, "replay_share": 0.5}.items()
    Path("new.txt").write_text(Path("new.txt").read_text().upper())
    assert advice()["arms"][0]["mean_new_loss"] != kept["mean_new_loss"]


def test_a_run_stops_at_the_budgets_end_and_no_advice_comes_from_a_part_of_it(settings, monkeypatch):
    steps = []
    monkeypatch.setattr(transformers.Trainer, "floating_point_ops", lambda *_: steps.append(1) or 0)
    monkeypatch.setattr("replaybench.running.runner.Runner.is_out_of_time", property(lambda _: bool(steps)))
    monkeypatch.setattr(language_race, "_GRACE", -1000)
    advice = replaybench.recommend(**settings, jobs=1)
    assert len(steps) == 1 and not advice["decided"] and "before one of the 20 runs had finished" in advice["reason"]
    assert advice["settings"] == settings | {
        "lr": 1e-4,
        "batch": 8,
        "epochs": 1,
        "replay_share": 0.25,
        "pretrained_tasks": 1,
    }


def test_a_base_model_with_one_text_is_judged_by_its_divergence(settings, monkeypatch):
    def measured(seed, replay_share, **_):
        return {"percent_changed": 0, "drift_kl": 0.2 - 0.4 * replay_share, "new_loss": 1, "new_loss_before": 2}

    monkeypatch.setattr(language_race, "_measured", measured)
    advice = replaybench.recommend(**settings | {"data": "new.txt"}, jobs=1)
    assert advice["choice"] == "self-replay at 50%" and "a KL divergence of 0.200" in advice["reason"]


def test_the_printed_call_saves_an_adapter(settings):
    words, code = advised(**settings, adapter="lora", samples_per_task=8, flags=("--budget", 0))
    assert "Nothing was measured" in words and "Without samples_per_task" in code
    executed(code)
    weights = transformers.AutoModelForCausalLM.from_pretrained("tuned-model").state_dict()
    assert any(weight.any() for name, weight in weights.items() if "lora_B" in name)


def test_the_printed_classifier_learns_the_users_texts(bert):
    rows = [f"{word} {letter},{word}\n" for word in ("aaaa", "bbbb", "cccc", "dddd") for letter in "efghijklmn"]
    Path("it's.csv").write_text("".join(["words,kind\n", *rows]))
    given = {"data": "it's.csv", "text_column": "words", "label_column": "kind"}
    executed(advised(**given, encoder=bert, flags=("--budget", 0))[1])
    model = replaybench.IncrementalClassifier.load("classifier")
    [(texts, labels)] = labelled_batches(**given, test=True)
    assert model.predict(texts).tolist() == labels and model.class_count_.sum() + len(texts) == 40
    assert len(model._summary.origin) == classifier_check.RANDOM_FEATURES


@pytest.mark.parametrize("side", [16, 200])
def test_the_printed_classifier_learns_the_users_images_at_their_own_size(vit, side):
    for number in range(20):
        Path("photos", colour := ("red", "blue")[number % 2]).mkdir(parents=True, exist_ok=True)
        image = Image.new("RGB", (side, side), colour)
        image.paste("white", (0, 0, 1 + number // 2, 1))
        image.save(f"photos/{colour}/{number}.png")
    executed(advised(data="photos", encoder=vit, flags=("--budget", 0))[1])
    model = replaybench.IncrementalClassifier.load("classifier")
    assert model.predict(["photos/red/0.png", "photos/blue/1.png"]).tolist() == ["red", "blue"]
    assert np.shape(next(labelled_batches("photos"))[0][0]) == (side, side, 3)


def test_a_model_that_does_not_write_classifies_the_same_records(bert, gpt):
    Path("a.jsonl").write_text(json.dumps({"prompt": "a", "completion": "b"}))
    found = [language_race.is_for_language_model({"data": "a.jsonl", "model": f"hf:{model}"}) for model in (bert, gpt)]
    assert found == [False, True]


def test_a_fine_tuned_classifier_races_only_what_runs_on_it(bert):
    given = {"data": (["ab", "cd", "ef", "gh"] * 10, [0, 1, 2, 3] * 10), "model": f"hf:{bert}", "tasks": 2}
    plain = Designer().run_for(given)
    assert list(recommendation._recipes(plain)) == ["random, averaged weights"]
    for select in recommendation.shortlist(plain):
        assert replaybench.run(**given, select=select)["status"] == "finished"
    assert replaybench.recommend(**given, budget=0)["choice"] == "random"


def test_the_controls_run_on_a_fine_tuned_classifier(bert):
    given = {"data": ([f"{word} {n}" for n in range(10) for word in "abcd"], [0, 1, 2, 3] * 10), "model": f"hf:{bert}"}
    records = replaybench.compare(["entropy"], **given, tasks=2, controls=True, seeds=1, jobs=1)
    assert [record["control"] for record in records] == [None, None, "placebo", "class-matched", "compute-matched"]


def test_the_controls_run_on_a_language_model(settings):
    small = {"samples_per_task": 16, "test_per_task": 4, "replay_batch": 2}
    records = replaybench.compare(["loss"], **settings, **small, controls=True, seeds=1, jobs=1)
    assert {record["status"] for record in records} == {"finished"} and records[-1]["control"] == "compute-matched"
