import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image
from saved.reloading import assert_as_reported, images, trained

from replaybench import ReplayBenchError, load_model

peft = pytest.importorskip("peft")

_RNG = np.random.default_rng(0)
LABELS = np.array(["w", "x", "y", "z"])[np.arange(120) % 4]
TEXTS = [" ".join(_RNG.choice([label, label, *"abc"], _RNG.integers(3, 12))) for label in LABELS]
TABLE = pd.DataFrame({"text": TEXTS, "label": LABELS, "split": ["train"] * 80 + ["test"] * 40})
NEW = TABLE[80:]


@pytest.fixture
def texts(tmp_path):
    TABLE.to_csv(tmp_path / "texts.csv", index=False)
    return {"data": tmp_path / "texts.csv", "tasks": 2, "group_column": "none"}


def test_an_encoders_model_takes_texts_and_cuts_them_as_the_run_did(bert, texts, tmp_path):
    encoder = shutil.copytree(bert, tmp_path / "encoder")
    result, model = trained(tmp_path / "out", **texts, encoder=encoder, method="slda", max_tokens=6)
    (tmp_path / "new.csv").write_text("\n".join(["text", *NEW.text]))
    for form in (list(NEW.text), NEW.text, NEW, NEW.to_dict("records"), tmp_path / "new.csv"):
        assert_as_reported(result, model.predict(form), NEW.label)
    with pytest.raises(ReplayBenchError, match="put a single one in a list"):
        model.predict("a b")

    moved = encoder.rename(tmp_path / "moved")
    with pytest.raises(ReplayBenchError, match="is gone; give its place as `pretrained`"):
        load_model(tmp_path / "out")
    assert_as_reported(result, load_model(tmp_path / "out", pretrained=moved).predict(NEW), NEW.label)
    (moved / "config.json").write_text((moved / "config.json").read_text() + " ")
    with pytest.raises(ReplayBenchError, match="was fitted with revision"):
        load_model(tmp_path / "out", pretrained=moved)


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_a_tuned_text_model_opens_here_and_in_transformers(bert, texts, tmp_path, adapter):
    base = shutil.copytree(bert, tmp_path / "base")
    settings = {"model": f"hf:{base}", "adapter": adapter, "lr": 0.01, "predict": "ncm"}
    result, model = trained(tmp_path / "out", **texts, **settings)
    folder = model.folder / "pretrained"
    if adapter == "lora":
        theirs = peft.PeftModel.from_pretrained(transformers.AutoModel.from_pretrained(base), folder)
    else:
        shutil.rmtree(base)
        model, theirs = load_model(tmp_path / "out"), transformers.AutoModel.from_pretrained(folder)
    assert_as_reported(result, model.predict(NEW), NEW.label)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)("w a x", return_tensors="pt")["input_ids"]
    torch.testing.assert_close(theirs(tokens).last_hidden_state.mean(1), model.network.backbone(tokens))


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_a_tuned_language_model_opens_with_from_pretrained(gpt, tmp_path, adapter):
    for name in ("old", "new"):
        (tmp_path / f"{name}.txt").write_text(
            "\n\n".join(f"{name} {row} {text}" for row, text in enumerate(TEXTS[:40]))
        )
    data = f"{tmp_path / 'old.txt'},{tmp_path / 'new.txt'}"
    settings = {"data": data, "model": f"hf:{gpt}", "target": "next-token", "max_tokens": 16, "lr": 0.01}
    model = trained(tmp_path / "out", **settings, adapter=adapter)[1]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(model.folder / "pretrained")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.folder / "pretrained")
    tokens = tokenizer("new 3 w", return_tensors="pt")["input_ids"]
    logits = theirs(tokens).logits[0, -1].detach()
    assert not torch.allclose(logits, transformers.AutoModelForCausalLM.from_pretrained(gpt)(tokens).logits[0, -1])
    np.testing.assert_allclose(model.scores(["new 3 w", "a longer text"])[0], logits, atol=1e-5)
    assert model.predict(["new 3 w"]).tolist() == [tokenizer.decode([logits.argmax()])]
    with pytest.raises(ReplayBenchError, match="more than the 64 tokens"):
        model.predict(["a" * 65])


@pytest.mark.parametrize(
    ("network", "sizes", "settings"),
    [
        ("vit", [(12, 10)], {"method": "slda"}),
        ("resnet", [(40, 30), (30, 50), (33, 33)], {"method": "slda"}),
        ("clip", [(40, 30), (30, 50), (33, 33)], {"predict": "ncm"}),
        ("vit", [(12, 10)], {"predict": "ncm", "adapter": "lora"}),
    ],
)
def test_images_reach_a_pretrained_model_as_in_the_run(request, tmp_path, network, sizes, settings):
    def pictures(seed):
        x, y = images(40, seed)
        return [Image.fromarray(pixels).resize(sizes[row % len(sizes)]) for row, pixels in enumerate(x)], y

    folder, (x, y) = request.getfixturevalue(network), pictures(2)
    given = {"encoder": folder} if "method" in settings else {"model": f"hf:{folder}"}
    result, model = trained(tmp_path, data={"train": pictures(1), "test": (x, y)}, tasks=2, **given, **settings)
    assert_as_reported(result, model.predict(x), y)
