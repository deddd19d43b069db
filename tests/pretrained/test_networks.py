import copy
import gc
import json
import pickle
import shutil
import weakref

import numpy as np
import pytest
import torch
from pretrained.samples import builder, load_pictures, pictures

from replaybench.data.dataset import Dataset, ReadOptions
from replaybench.errors import ReplayBenchError
from replaybench.loading import load
from replaybench.parts import AveragedWeights
from replaybench.selection.isolation import evaluation_copy
from replaybench.selection.layers import through_head
from replaybench.training.flops import prices_of

TOKENS = torch.tensor([[2, 5, 6, 3, -1, -1], [2, 7, 3, -1, -1, -1]])


def tokens(target="class"):
    return Dataset("tokens", "tokens", TOKENS.int().numpy(), np.arange(2), np.zeros(2), ("a", "b"), target=target)


def built(folder, dataset, adapter="none", seed=0):
    build, _ = builder(f"hf:{folder}", dataset, adapter, 2)
    torch.manual_seed(seed)
    return pickle.loads(pickle.dumps(build))(dataset.x.shape[1:], 3)


def train(model, x):
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 1)
    for _ in range(2):
        model(x).square().mean().backward()
        optimizer.step()
    return model.eval()


@pytest.mark.parametrize("name", ["bert", "gpt"])
def test_a_texts_logits_depend_on_neither_padding_nor_batch(request, name):
    model = built(request.getfixturevalue(name), tokens()).eval()
    torch.testing.assert_close(model(TOKENS)[1], model(TOKENS[1:, :3])[0])
    seen = through_head(model, lambda: model(TOKENS), "")
    assert seen.heads == [model.head] and seen.features.shape == (2, 16) and seen.logits.shape == (2, 3)


def test_the_seed_fixes_the_head_and_nothing_else(bert):
    one, same, other = (built(bert, tokens(), seed=seed).state_dict() for seed in (0, 0, 1))
    assert all(torch.equal(one[name], same[name]) for name in one)
    assert [name for name in one if not torch.equal(one[name], other[name])] == ["head.weight", "head.bias"]
    assert torch.equal(built(bert, tokens(), "lora").head.weight, one["head.weight"])


@pytest.mark.parametrize(("name", "target"), [("bert", "class"), ("gpt", "next-token"), ("vit", None), ("clip", None)])
def test_lora_saves_only_what_trains(request, name, target):
    folder = request.getfixturevalue(name)
    dataset, x = (tokens(target), TOKENS) if target else (load_pictures(pictures(4)), torch.rand(2, 3, 24, 30))
    model = train(built(folder, dataset, "lora"), x)
    state = copy.deepcopy(model).requires_grad_(False).state_dict()
    assert set(state) == {name for name, weight in model.named_parameters() if weight.grad is not None}
    assert all("lora_" in name or name.startswith("head.") for name in state)
    fresh = copy.deepcopy(built(folder, dataset, "lora", seed=1)).eval()
    assert not torch.allclose(fresh(x), model(x))
    fresh.load_state_dict(state)
    assert torch.equal(fresh(x), model(x))
    with pytest.raises(RuntimeError, match="Missing key"):
        fresh.load_state_dict(dict(list(state.items())[1:]))
    prices = prices_of(model, x[:2])
    assert 0 < prices["forward"] < prices["training"]


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_saved_weights_load_into_transformers_as_the_manual_says(gpt, adapter):
    from peft import LoraConfig, inject_adapter_in_model
    from transformers import AutoModelForCausalLM

    tuned, x = train(built(gpt, tokens("next-token"), adapter), TOKENS), TOKENS[:, :3]
    model = AutoModelForCausalLM.from_pretrained(gpt)
    assert not torch.allclose(model(x).logits, tuned(x))
    if adapter == "lora":
        inject_adapter_in_model(LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", fan_in_fan_out=True), model)
    state = {name.removeprefix("backbone.model."): weight for name, weight in tuned.state_dict().items()}
    model.load_state_dict(state, strict=False)
    torch.testing.assert_close(model.eval()(x).logits, tuned(x))
    assert tuned(TOKENS).shape == (2, 6, 257)


def test_copies_share_only_the_weights_that_lora_froze(gpt):
    model = built(gpt, tokens("next-token"), "lora").eval()
    twin, average, before = evaluation_copy(model), AveragedWeights(model, 1), model(TOKENS)
    for weight, copied in zip(model.parameters(), twin.parameters(), strict=True):
        assert (weight.data_ptr() == copied.data_ptr()) != weight.requires_grad
    after = train(model, TOKENS)(TOKENS)
    average.update()
    assert torch.equal(twin(TOKENS), before) and not torch.equal(after, before)
    torch.testing.assert_close(average.model(TOKENS), after)
    twin.double()
    assert torch.equal(model(TOKENS), after)


def test_weights_that_are_frozen_for_a_while_are_copied(bert):
    model = built(bert, tokens()).requires_grad_(False)
    pairs = zip(model.parameters(), evaluation_copy(model).parameters(), strict=True)
    assert all(weight.data_ptr() != copied.data_ptr() for weight, copied in pairs)


def test_an_earlier_model_is_freed_before_the_next_is_loaded(bert):
    gc.disable()
    try:
        cycle = [built(bert, tokens())]
        cycle.append(cycle)
        earlier = weakref.ref(cycle[0])
        del cycle
        built(bert, tokens())
        assert earlier() is None
    finally:
        gc.enable()


def test_the_wrong_kind_of_model_is_refused(bert, vit, resnet):
    images = load_pictures(pictures(4))
    for folder, dataset, adapter, message in [
        (bert, tokens("next-token"), "none", "not a left-to-right language model"),
        (vit, tokens("next-token"), "none", "not a left-to-right language model"),
        (bert, images, "none", "does not take images"),
        (resnet, images, "lora", "no linear layer"),
        (vit, load_pictures(np.eye(4)), "none", "takes text or images"),
    ]:
        with pytest.raises(ReplayBenchError, match=message):
            builder(f"hf:{folder}", dataset, adapter, 2)


def test_only_the_resolved_revision_is_built(bert, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "model")
    build, revision = builder(f"hf:{folder}", tokens(), "none", 2)
    (folder / "README.md").write_text("Notes are no part of it.")
    assert builder(f"hf:{folder}", tokens(), "none", 2)[1] == revision
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + np.float32(0.5).tobytes())
    assert builder(f"hf:{folder}", tokens(), "none", 2)[1] != revision
    with pytest.raises(ReplayBenchError, match="changed during the command"):
        build((6,), 2)


@pytest.mark.parametrize("key", [None, "attn_implementation", "_attn_implementation"])
def test_no_code_is_taken_from_the_hub(bert, tmp_path, key):
    folder = shutil.copytree(bert, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | ({key: "kernels-community/flash-attn3"} if key else {})))
    model = built(folder, tokens()).backbone.model
    assert not model.train().use_kernels and not model.eval().use_kernels
    assert model.config._attn_implementation == "sdpa"


def test_distilgpt2_by_name(online, tmp_path):
    from transformers import AutoModelForCausalLM

    commit = online(name := "distilbert/distilgpt2")
    (path := tmp_path / "a.txt").write_text("The quick brown fox jumps over the lazy dog.\n" * 20)
    dataset = load(path, ReadOptions(target="next-token"), model=f"hf:{name}", max_tokens=8)
    assert dataset.x[0].tolist() == [464, 2068, 7586, 21831, 18045, 625, 262, 16931]
    build, revision = builder(f"hf:{name}", dataset, "none", 8)
    x = torch.tensor(dataset.x[:1]).long()
    assert revision == commit
    torch.testing.assert_close(build((8,), 1).eval()(x), AutoModelForCausalLM.from_pretrained(name)(x).logits)
