"""Every kind of part on the pretend GPU of `card.py`, against the CPU.

The card cannot be taken out of a process again, so `test_second_device.py` gives these tests one of their own.
To run some by hand: pytest tests/second_device/trial.py -k NAME
"""

import io
import shutil
import sys
from importlib.util import find_spec
from typing import get_args

import numpy as np
import pytest
import torch
from internals import MAKER, resumed_after_every_step, run_for
from second_device.card import CARD, NAME
from selection.toys import batch, frozen, network
from streams import COLOUR, GREY, PUZZLES, REGRESSION, noisy_net
from torch import nn
from torch.testing import assert_close

import replaybench
from replaybench import ReplayBuffer, parts
from replaybench.experiments import api
from replaybench.families import MODELS
from replaybench.memory.policies import POLICIES
from replaybench.methods.generative import GENERATORS
from replaybench.methods.table import LOSSES, METHODS
from replaybench.raven.networks.air import Scene
from replaybench.raven.networks.front_end import SCALES
from replaybench.running.result import execute
from replaybench.selection.strategies import RECIPES
from replaybench.settings.presets import PRESETS
from replaybench.spec import Control, Spec
from replaybench.targets import TARGETS
from replaybench.training import devices, inputs
from replaybench.training.checkpoints import Checkpoints

if HAS_HF := find_spec("transformers") is not None:
    from pretrained.conftest import bert, clip, gpt, resnet, vit  # noqa: F401


@pytest.fixture(autouse=True)
def the_card_is_a_device(monkeypatch):
    """The setting `device` takes its name, and the data is kept there, as on CUDA."""
    device_of, check_name, start = devices.device_of, devices.check_device_name, inputs.Inputs.__init__
    stand_ins = {
        "device_of": lambda name: CARD if name == NAME else device_of(name),
        "check_device_name": lambda name: name if name == NAME else check_name(name),
    }
    for module in [module for name, module in sys.modules.items() if name.startswith("replaybench.")]:
        for name in stand_ins.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, stand_ins[name])

    def start_with_resident_data(self, dataset, spec, device, *others, **keywords):
        start(self, dataset, spec, device, *others, **keywords)
        if device == CARD and inputs.fits_on(dataset, device):
            self._resident = inputs.resident_copy(dataset, device)

    monkeypatch.setattr(inputs.Inputs, "__init__", start_with_resident_data)


def test_the_card_refuses_what_cuda_refuses():
    there, here = torch.ones(2, device=CARD), torch.ones(2)
    for mistake in (
        lambda: there + here,
        lambda: torch.cat([here, there]),
        lambda: here[there.long()],
        lambda: there.index_select(0, here.long()),
        lambda: torch.zeros(()).add_(there.sum()),
        lambda: there.long() @ there.long(),
        lambda: there.normal_(generator=torch.Generator()),
        there.numpy,
    ):
        with pytest.raises((RuntimeError, TypeError), match=r"(?i)card|cuda"):
            mistake()
    assert (there[here.long()] * here.sum()).tolist() == [2, 2]


# Runs

SHORT = {"tasks": 2, "samples_per_task": 10, "batch": 5, "test_per_task": 6}
SMALL = SHORT | {"model": noisy_net}
REPLAY = SMALL | {"memory": 8, "replay_batch": 3, "candidates": 6}


def choices(setting):
    return get_args(Spec.model_fields[setting].annotation)


def weights_of(output):
    weights = torch.load(io.BytesIO(output.files["model.pt"]), weights_only=True)
    assert not any(weight.device == CARD for weight in weights.values()), "a saved model must open without a GPU"
    return weights


def assert_alike(found, wanted, tolerance=1e-4):
    assert found.result["status"] == wanted.result["status"] == "finished"
    assert found.result["versions"]["device_name"] == NAME
    assert found.result["replay"] == wanted.result["replay"]
    assert found.result["cost"]["flops"] == wanted.result["cost"]["flops"]
    assert found.result["metrics"] == pytest.approx(wanted.result["metrics"], abs=tolerance)
    assert_close(weights_of(found), weights_of(wanted), atol=tolerance, rtol=tolerance)


def check_run(**settings):
    outputs = [execute(run_for(**settings, device=device), Checkpoints(), save_model=True) for device in (NAME, "cpu")]
    assert_alike(*outputs)


@pytest.mark.parametrize("select", [*RECIPES, "bald:cached", "loss:proportional", "entropy:easy:balanced"])
def test_strategies(select):
    check_run(**SMALL, memory=8, replay_batch=3, select=select)


def check_learner(**settings):
    """It gets what any learner needs, and leaves out what it has no use for."""
    settings |= SHORT | {"data": GREY, "epochs": 1, "test_mask": "task", "crop": 1}
    runs = [MAKER.make(settings | {"device": device})[0] for device in (NAME, "cpu")]
    assert_alike(*(execute(run, Checkpoints(), save_model=True) for run in runs))


@pytest.mark.parametrize("method", METHODS)
def test_methods(method):
    check_learner(method=method)


@pytest.mark.parametrize("preset", [name for name in PRESETS if "raven" not in name])
def test_presets(preset):
    check_learner(preset=preset)


def users_score(pool, view, rng):
    return view.losses(pool).numpy() + view.features(pool).norm(dim=1).numpy()


SETTINGS = [
    *({"keep": name} for name in POLICIES),
    *({"loss": name, "crop": 1} for name in LOSSES),
    *({"control": name, "select": "loss"} for name in get_args(Control)),
    *({"optimizer": name, "select": "mir", "model": "mlp", "lr": 1e-3} for name in ("sgd", "adam", "adamw")),
    {"optimizer": "muon", "data": COLOUR, "model": "resnet18", "resnet_width": 2, "batch": 2, "warp": 0.2},
    *({"scoring_norm": name, "select": "entropy"} for name in choices("scoring_norm")),
    *({"test_mask": name} for name in choices("test_mask")),
    *({"engine": "graph", "model": "mlp", "select": name} for name in ("mir", "max-loss", "kmeans", "bald")),
    {"select": users_score, "keep": users_score},
    {"data": COLOUR, "crop": 1, "flip": True, "distort": True, "review": 0.1},
    {"average": 0.2, "predict": "ncm", "reestimate_norm": True, "eval_every": 1},
    {"base_epochs": 1, "freeze_norm": True, "passes": "joint", "loss": "der++", "select": "max-loss"},
    {"model": "mlp", "head": "cosine", "fast_paths": False},
]


def named(settings):
    return " ".join(f"{name}={value}" if isinstance(value, str) else name for name, value in settings.items())


@pytest.mark.parametrize("settings", SETTINGS, ids=named)
def test_settings_of_replay(settings):
    check_run(**REPLAY | settings)


@pytest.mark.parametrize(
    "settings",
    [
        *({"method": "generative", "generator": name, "generator_steps": 2} for name in GENERATORS),
        {"method": "generative", "conditional": True, "select": "entropy"},
        {"method": "gdumb", "epochs": 1, "cutmix": 0.9},
        {"method": "slda", "random_features": 16},
    ],
    ids=named,
)
def test_settings_of_other_methods(settings):
    check_run(**SHORT | settings)


@pytest.mark.parametrize("model", [name for name, family in MODELS.items() if family.starts_blank])
def test_networks(model, monkeypatch):
    monkeypatch.setattr("replaybench.raven.air_training._BATCH", 2)
    # An AIR with one step of training would find nothing for the solver to work on.
    monkeypatch.setattr(Scene, "counts", property(lambda scene: scene.another.isfinite().sum(1)))
    for name, scales in list(SCALES.items()):  # Every slot of Rel-AIR runs the same code, and takes long here.
        monkeypatch.setitem(SCALES, name, scales[: 2 if name == "Out-InCenter" else 1])
    settings = {"tasks": 2, "samples_per_task": 2, "test_per_task": 2, "batch": 2, "optimizer": "sgd", "lr": 1e-3}
    if "puzzles" in MODELS[model].kinds:
        settings = PUZZLES | settings | {"base_epochs": 0} | ({"air_steps": 1} if model == "rel-air" else {})
    check_run(**settings, model=model, select="loss", replay_batch=2)


@pytest.fixture
def corpus(tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).write_text(" ".join(f"{name} {number}" for number in range(150)), encoding="utf-8")
    return {"data": f"{tmp_path / 'old'},{tmp_path / 'new'}", "max_tokens": 8}


def fixture_model(request, name):
    if not HAS_HF:
        pytest.skip("transformers is not installed")
    return request.getfixturevalue(name)


@pytest.mark.parametrize("target", TARGETS)
def test_targets(target, request):
    x, _, site = REGRESSION
    data = {"class": GREY, "regression": REGRESSION, "multi-label": (x, (x[:, :3] > 0).astype(int), site)}
    if target == "next-token":
        settings = request.getfixturevalue("corpus") | {"model": f"hf:{fixture_model(request, 'gpt')}"}
    else:
        settings = {"data": data[target]}
    sizes = {"samples_per_task": 8, "batch": 4, "test_per_task": 4}
    check_run(**settings, **sizes, target=target, select="mir", optimizer="sgd", lr=0.05)


TEXTS = [f"{word} " * (1 + number % 4) for word in ("card", "money", "the", "my") for number in range(10)]
INPUTS = {"bert": (TEXTS, np.arange(4).repeat(10)), "vit": COLOUR, "resnet": GREY, "clip": COLOUR}


@pytest.mark.parametrize(("kind", "adapter"), [*((kind, "none") for kind in INPUTS), ("bert", "lora"), ("gpt", "lora")])
def test_pretrained_models(kind, adapter, request, corpus):
    data = corpus | {"target": "next-token"} if kind == "gpt" else {"data": INPUTS[kind], "tasks": 2}
    settings = {"model": f"hf:{fixture_model(request, kind)}", "adapter": adapter, "optimizer": "sgd", "lr": 0.01}
    check_run(**data, **settings, select="loss", samples_per_task=4, batch=4, test_per_task=4)


@pytest.mark.parametrize("kind", ["bert", "vit"])
def test_frozen_encoders(kind, request, monkeypatch, tmp_path):
    features = []
    for device in (NAME, "cpu"):
        monkeypatch.setenv("REPLAYBENCH_CACHE", str(tmp_path / device))
        run = run_for(data=INPUTS[kind], encoder=str(fixture_model(request, kind)), tasks=2, device=device)
        features.append(np.array(run.dataset.x))
    np.testing.assert_allclose(*features, atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        REPLAY | {"select": "max-loss", "loss": "der++", "optimizer": "adam", "lr": 1e-3, "average": 0.2},
        *(SMALL | {"method": name, "epochs": 1} for name in ("ewc", "distillation")),
        SHORT | {"method": "generative"},
    ],
    ids=named,
)
def test_resuming(settings, tmp_path):
    whole = execute(run_for(**settings), Checkpoints(), save_model=True)
    assert_alike(resumed_after_every_step(run_for(**settings, device=NAME), tmp_path), whole)


def test_data_that_is_too_large_to_keep_there(monkeypatch):
    monkeypatch.setattr(inputs, "fits_on", lambda dataset, device: False)
    check_run(**REPLAY, select="mir")


@pytest.mark.parametrize("settings", [{"method": "mkd"}, {"model": noisy_net, "predict": "ncm"}], ids=named)
def test_a_saved_model_predicts_alike_on_both_devices(settings, tmp_path):
    given = {"data": COLOUR, "model": "mlp", "tasks": 2, "device": NAME} | settings
    replaybench.run(out=tmp_path, save_model=True, **given)
    models = [replaybench.load_model(tmp_path, model=settings.get("model"), device=name) for name in (NAME, "cpu")]
    np.testing.assert_allclose(*(model.scores(COLOUR["test"][0]) for model in models), atol=1e-5)


def test_bfloat16():
    check_run(**REPLAY, precision="bf16", select="entropy")


def test_a_builder_that_moves_its_model_to_the_card(monkeypatch):
    def build(input_shape, n_classes):
        return noisy_net(input_shape, n_classes).to("card:0")

    monkeypatch.setattr(api, "report_on", lambda plan, out: None)
    settings = SHORT | {"data": GREY, "select": "mir"}
    wanted = replaybench.run(**settings, model=noisy_net, device="cpu")["metrics"]
    for device in (NAME, "cpu"):
        assert replaybench.run(**settings, model=build, device=device)["metrics"] == pytest.approx(wanted)


# ReplayBuffer and the parts


def moved(samples, device):
    return tuple(part.to(device) for part in samples)


def drawn_by(options, samples_on, model_on):
    """Adds, draws, removes and restores, and gives all that came out."""
    model, buffer, draws = network(nn.BatchNorm1d(6)).to(model_on), ReplayBuffer(8, **options), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    for step in range(2):
        new = moved(batch(6, step), samples_on)
        buffer.add(new, task=step, model=model, ids=torch.arange(6, device=samples_on) + 6 * step)
        draws.append(buffer.sample(3, model, incoming=new, optimizer=optimizer))
    buffer.remove([1, 7])
    torch.save(buffer.state_dict(), file := io.BytesIO())
    del buffer
    buffer = ReplayBuffer(8, **options)
    if "storage" not in options:
        buffer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    draws += [buffer.sample(3, model, incoming=new, optimizer=optimizer), buffer.samples(), buffer.sample(0)]
    assert {part.device for draw in draws for part in draw} == {torch.device(samples_on)}
    return frozen(draws)


def cross_entropy(model, samples):
    x, y = moved(samples, model[0].weight.device)
    return nn.functional.cross_entropy(model(x), y, reduction="none")


OPTIONS = [
    *({"select": name} for name in RECIPES),
    *({"keep": name} for name in POLICIES),
    {"select": users_score, "keep": users_score},
    {"select": "mir", "keep": "gss", "loss": cross_entropy},
    {"select": "kmeans", "features": "1", "scoring_norm": "batch", "candidates": "all"},
    {"select": "max-loss:balanced", "labels": 1, "transform": lambda samples: (samples[0] * 2, samples[1])},
    {"select": "entropy", "forward": lambda model, samples: model(samples[0].to(model[0].weight.device))},
    {"select": "loss", "pad": {0: 0}, "pad_side": "left", "keep": users_score},
    {"select": "loss", "storage": "folder"},
]


@pytest.mark.parametrize("options", OPTIONS, ids=named)
def test_buffers(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = []
    for samples_on, model_on in (("cpu", "cpu"), (CARD, CARD), ("cpu", CARD)):
        shutil.rmtree("folder", ignore_errors=True)
        found.append(drawn_by(options, samples_on, model_on))
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("options", [{}, {"pad": {0: 0}}])
def test_a_buffer_takes_logits_scores_and_later_batches_from_any_device(options):
    def scores_after(first, later):
        buffer, (x, y) = ReplayBuffer(8, "max-loss", **options), batch(4)
        buffer.add(moved((x, y), first), logits=x.to(later))
        buffer.add(moved((x, y), later), scores=y.to(later))
        buffer.update(buffer.draw(4), -x.to(later))
        buffer.update(draw := buffer.draw(2), scores=torch.ones(2, device=later))
        assert draw.samples[0].device == torch.device(first)
        return frozen(buffer.state_dict()["columns"])

    assert scores_after(CARD, "cpu") == scores_after("cpu", CARD) == scores_after("cpu", "cpu")


def test_a_folder_opens_on_a_machine_without_its_device(tmp_path, monkeypatch):
    buffer = ReplayBuffer(8, storage=tmp_path)
    buffer.add(moved(batch(4), CARD))
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:99")
        buffer.save()
    del buffer
    assert_close(ReplayBuffer(8, storage=tmp_path).samples(), batch(4))


def test_parts():
    def results(device):
        model, (x, y) = network(nn.BatchNorm1d(6)).to(device), moved(batch(6), device)
        average = parts.AveragedWeights(model, 0.5)
        average.update()
        return [
            parts.restricted_cross_entropy(model(x), y, torch.arange(3)),
            parts.crop_and_flip(x.view(6, 1, 2, 2), np.random.default_rng(0), crop=1),
            average.model(x),
            parts.reestimate_norm(model, x)(x),
            parts.NearestClassMean(x, y.cpu())(x),
        ]

    assert_close([result.cpu() for result in results(CARD)], results("cpu"))
