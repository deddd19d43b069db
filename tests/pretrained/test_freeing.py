"""A finished run's weights are freed at once, without waiting for the garbage collector."""

import gc
import weakref

import pytest
from streams import result_of

from replaybench.pretrained.networks import FineTuned


@pytest.mark.parametrize("settings", [{"select": "loss"}, {"adapter": "lora", "average": 0.5}])
def test_a_finished_language_model_is_freed(gpt, tmp_path, monkeypatch, settings):
    for name in ("old", "new"):
        (tmp_path / name).write_text(" ".join(f"{name} {number}" for number in range(50)), encoding="utf-8")
    data = {"data": f"{tmp_path / 'old'},{tmp_path / 'new'}", "max_tokens": 8, "samples_per_task": 8, "batch": 4}
    weights, forward = [], FineTuned.forward

    def noted(model, x):
        weights.extend(map(weakref.ref, model.parameters() if model.training else ()))
        return forward(model, x)

    monkeypatch.setattr(FineTuned, "forward", noted)
    gc.disable()
    try:
        result_of(model=f"hf:{gpt}", target="next-token", **data, **settings)
        assert weights and all(weight() is None for weight in weights)
    finally:
        gc.enable()
