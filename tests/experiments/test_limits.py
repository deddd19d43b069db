import shutil
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from experiments.commands import TINY_SETTINGS, command, process
from streams import COLOUR, GREY
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import replaybench
from replaybench import ReplayBenchError
from replaybench.experiments.designer import Designer
from replaybench.running import preflight

pytestmark = pytest.mark.usefixtures("no_report", "here")
REFUSED = {
    "run --scenario instance --tasks 1000000000": "tasks should be at most 10,000",
    "run --preset best --scenario instance --tasks 1000000000": "tasks should be at most",
    "run --data raven-generated --set per_configuration=1000000000": "per_configuration should be at most",
    "data generate-raven out --per-configuration 1000000000": "per_configuration should be at most",
    "run --method generative --set vae_latent=1000000000": "vae_latent should be at most",
    "run --method generative --set generator_steps=1000000000": "generator_steps should be at most",
    "run --method generative --set generator=gan --set generator_batch=1000000": "generator_batch should be at most",
    "run --method generative --set generator=gan --set gan_latent=1000000000": "gan_latent should be at most",
    "run --method generative --candidates 100000000": "candidates should be at most",
    "run --preset generative --replay-batch 100000000": "replay_batch should be at most",
    "run --memory unbounded --replay-batch 100000000 --select random:balanced": "replay_batch should be at most",
    f"run --memory {10**30}": "memory should be at most",
    "run --lr 1e300": "lr should be at most 1e+30",
    "compare --tune lr=0.1,1e300": "lr should be at most",
    "run --set weight_decay=1e300": "weight_decay should be at most",
    "run --set average=1e-300": "average should be 0 or at least",
    "run --set updates=1000000000": "updates should be at most",
    "run --method offline --set epochs=1000000000": "epochs should be at most",
    "run --set threads=1000000000": "threads should be at most",
    "run --set lora_rank=1000000000": "lora_rank should be at most",
    "run --set max_tokens=1000000000": "max_tokens should be at most",
    f"run --seed {10**300}": "seed should be at most",
    "compare --jobs 1000000000": "jobs should be a whole number from 1 to 1,024",
    "study grid.toml": "at most 10,000 combinations",
    "study runs.toml": "1,000,000 runs are planned",
    "study lists.toml": "nested too deeply",
    "study keys.toml": "nested too deeply",
    "study digits.toml": "too many digits",
    "study long.toml": "limit of 1,000,000 characters",
    "compare --select mir,random --sweep memory=1,2,3 --tune lr=1,2 --seeds 10000": "120,000 runs are planned",
}
HUNDRED = list(range(1, 101))
STUDIES = {
    "grid.toml": f"[grid]\nmemory = {HUNDRED}\nbatch = {HUNDRED}\nlr = {HUNDRED}",
    "runs.toml": f"seeds = 5000\n[grid]\nmemory = {HUNDRED}\n[[section]]\n[[section]]",
    "lists.toml": "title = " + "[" * 5000 + "]" * 5000,
    "keys.toml": "a" + ".a" * 5000 + " = 1",
    "digits.toml": "seeds = " + "9" * 5000,
    "long.toml": "#" * 1_000_001,
}


@pytest.mark.parametrize(("line", "cause"), REFUSED.items(), ids=[line[:70] for line in REFUSED])
def test_an_absurd_value_is_refused_by_name(here, line, cause):
    if (name := line.removeprefix("study ")) in STUDIES:
        (here / name).write_text(STUDIES[name])
    ran = command(*line.split())
    assert ran.code == 1 and ran.err.count("\n") == 1 and cause in ran.err


def test_the_command_refuses_before_it_loads_torch():
    script = "import sys; sys.modules['torch'] = None; from replaybench.cli import main; main()"
    with process("-c", script, "compare", "--lr", 1, "--seeds", 10**9) as started:
        assert started.communicate()[1] == "error: seeds should be at most 10,000\n"


def test_python_callers_meet_the_same_limits():
    with pytest.raises(ReplayBenchError, match="tasks should be at most"):
        replaybench.run(scenario="instance", tasks=10_001)


@pytest.mark.parametrize(
    "settings",
    [
        dict.fromkeys(("memory", "candidates", "batch", "replay_batch", "eval_every"), 10**18) | {"seed": 2**128},
        {"method": "offline", "epochs": 10**9, "patience": 1, "lr": 1e-30},
    ],
)
def test_a_count_that_is_only_a_cap_may_be_huge(settings):
    assert replaybench.run(data=GREY, tasks=2, device="cpu", **settings)["status"] == "finished"


def test_puzzles_that_the_disk_cannot_hold_are_not_generated(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1 << 30))
    with pytest.raises(ReplayBenchError, match=r"per_configuration=1000: needs 2\.7 GiB in .*1\.0 GiB are free"):
        replaybench.run(data="raven-generated", per_configuration=1000, image_size=160)


def test_a_sample_costs_its_activations_once_and_not_the_weights():
    model = nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.utils.parametrizations.weight_norm(nn.Linear(7, 3)))
    assert preflight.bytes_per_sample(model, torch.zeros(2, 5)) == 4 * (5 + 7)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"batch": 30}, "batch"),
        ({"replay_batch": 30}, "replay_batch"),
        ({"base_epochs": 1}, "base_batch"),
        ({"batch": 1000, "samples_per_task": 10, "method": "offline"}, "batch"),
        ({"batch": 1000, "samples_per_task": 10}, None),
    ],
)
def test_a_batch_that_memory_cannot_hold_is_refused_before_training(monkeypatch, settings, name):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2_500_000))  # About 22 samples.
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=0))
    designer = Designer()
    run = designer.run_for({"data": COLOUR, "device": "cpu", **settings})
    if name is None:
        designer.check([run])
    else:
        with pytest.raises(ReplayBenchError, match=rf"^{name}=\d+ needs at least"):
            designer.check([run])


@pytest.mark.parametrize("allocate", [torch.empty, np.empty])
def test_running_out_of_memory_all_the_same_says_what_to_lower(allocate):
    with pytest.raises(ReplayBenchError, match="out of memory; lower batch"):
        replaybench.run(select=lambda pool, view, rng: allocate(1 << 56), **TINY_SETTINGS)


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        self.values = max(self.values, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("settings", [{}, {"predict": "ncm", "memory": 2000}])
def test_no_tensor_grows_with_the_square_of_the_classes(settings):
    y = np.arange(4000) % 2000
    with LargestTensor() as largest:
        replaybench.run(data=(np.c_[y, np.arange(4000)] / 7, y), tasks=2, batch=500, device="cpu", **settings)
    assert 2000 * 400 <= largest.values <= 2000 * 1024
