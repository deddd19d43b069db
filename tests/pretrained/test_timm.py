"""timm's models, which need timm and torchvision. Neither is a dependency."""

import json
import sys

import numpy as np
import pytest
import torch
from pretrained.samples import load_pictures, pictures
from streams import result_of

from replaybench import IncrementalClassifier, ReplayBenchError


def saved(folder, architecture, **preprocessing):
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    model = timm.create_model(architecture, pretrained_cfg_overlay=preprocessing).eval()
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))


@pytest.mark.parametrize(
    ("architecture", "preprocessing"),
    [
        ("test_resnet", {"input_size": (3, 64, 64), "crop_pct": 0.95, "interpolation": "bilinear"}),
        ("test_resnet", {"input_size": (3, 64, 48), "crop_pct": 0.9, "crop_mode": "squash"}),
        ("test_vit", {}),
    ],
)
@torch.no_grad()
def test_an_encoder_gives_timms_own_features(tmp_path, architecture, preprocessing):
    model, transform = saved(tmp_path, architecture, **preprocessing)
    images = pictures(4)
    states = model.forward_features(torch.stack([transform(image) for image in images]))
    expected = model.forward_head(states, pre_logits=True).numpy()
    error = np.abs(load_pictures(images, encoder=str(tmp_path)).x - expected).max()
    assert error < 0.05 * np.abs(expected - expected.mean(0)).max()
    classifier = IncrementalClassifier(tmp_path, random_features=32).fit(images, list("abcd"))
    assert classifier.predict(images).tolist() == list("abcd")


@pytest.mark.parametrize(("architecture", "adapter"), [("test_resnet", "none"), ("test_vit", "lora")])
def test_a_timm_model_is_fine_tuned(tmp_path, architecture, adapter):
    saved(tmp_path, architecture)
    data = pictures(20), np.arange(20) % 4
    result = result_of(data=data, model=f"hf:{tmp_path}", adapter=adapter, batch=4)
    assert result["status"] == "finished" and result["cost"]["flops"] > 0


def test_preprocessing_that_pads_is_refused(tmp_path):
    saved(tmp_path, "test_resnet", crop_mode="border")
    with pytest.raises(ReplayBenchError, match="does more than resize"):
        load_pictures(pictures(4), encoder=str(tmp_path))


@pytest.mark.parametrize("missing", ["timm", "torchvision"])
def test_without_timm_the_refusal_names_it(tmp_path, monkeypatch, missing):
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": {}}))
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ReplayBenchError, match="is a timm model, which needs timm"):
        load_pictures(pictures(4), encoder=str(tmp_path))
    with pytest.raises(ReplayBenchError, match="is a timm model, which needs timm"):
        result_of(data=(pictures(20), np.arange(20) % 4), model=f"hf:{tmp_path}")
