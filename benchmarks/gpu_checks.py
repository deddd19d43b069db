"""What benchmarks/gpu checks and times. Each gives a dict that says whether it passed."""

import importlib.util
import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from benchmarks.contenders import in_avalanche
from replaybench.experiments.comparison import EVERY_STRATEGY
from replaybench.memory.policies import POLICIES
from replaybench.methods.table import LOSSES, METHODS
from replaybench.running.execution import Execution
from replaybench.running.maker import RunMaker
from replaybench.running.result import execute
from replaybench.running.runner import Runner
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.devices import repeatable_process
from replaybench.training.engine.capturable import why_not_captured
from replaybench.training.engine.graph import CAPTURES
from replaybench.training.learner import Learner
from replaybench.training.loop import train
from replaybench.training.run import Run

MAKER = RunMaker()
# Of the distance that training moved the weights. Convolutions, Adam and bf16 magnify rounding, and get the loose one.
TIGHT, LOOSE = 0.002, 0.05


def images(per_class: int) -> dict:
    """CIFAR-10's shape, with a noisy pattern for each class."""
    rng = np.random.default_rng(0)
    patterns, labels = rng.integers(0, 128, (10, 3, 32, 32), np.uint8), np.arange(10).repeat(per_class)
    parts = {"train": labels, "test": np.arange(10).repeat(10)}
    return {part: (patterns[y] + rng.integers(0, 128, (len(y), 3, 32, 32), np.uint8), y) for part, y in parts.items()}


def cases() -> dict[str, dict]:
    digits = {"tasks": 2, "samples_per_task": 60, "test_per_task": 50, "lr": 0.03}
    resnet = {"data": images(5), "tasks": 2, "batch": 5, "lr": 1e-4, "candidates": 20}
    puzzles = {"data": "raven-generated", "per_configuration": 10, "image_size": 20, "tasks": 2, "optimizer": "sgd"}
    return {
        **{f"select={name}": digits | {"select": name} for name in EVERY_STRATEGY},
        **{f"method={name}": digits | {"method": name, "epochs": 1} for name in METHODS},
        "method=progressive": digits | {"method": "progressive", "test_mask": "task"},
        **{f"loss={name}": digits | {"loss": name, "crop": 1, "replay_batch": 10} for name in LOSSES},
        **{f"keep={name}": digits | {"keep": name, "memory": 40} for name in POLICIES},
        "adam, averaged": digits | {"optimizer": "adam", "lr": 1e-4, "select": "mir", "average": 0.1},
        "bf16": digits | {"precision": "bf16"},
        "resnet18, mir": resnet | {"select": "mir", "scoring_norm": "update"},
        "resnet18, preset best": resnet | {"preset": "best", "replay_batch": 10},
        "resnet18, preset best with sgd": resnet | {"preset": "best", "replay_batch": 10, "optimizer": "sgd"},
        "warps": digits | {"warp": 0.3},
        "puzzles": puzzles | {"select": "min-margin", "base_epochs": 1},
    }


@contextmanager
def watched() -> Iterator[dict]:
    """Counts graphs' replays, and collects warnings such as that of a failed capture."""
    seen, heard, log = {"replays": 0, "warnings": []}, BufferingHandler(1000), logging.getLogger("replaybench")

    def counting(capture):
        def count(replay):
            seen["replays"] += 1
            return replay()

        return lambda work: partial(count, capture(work))

    heard.setLevel(logging.WARNING)
    log.addHandler(heard)
    try:
        with mock.patch.dict(CAPTURES, {kind: counting(capture) for kind, capture in CAPTURES.items()}):
            yield seen
    finally:
        log.removeHandler(heard)
        seen["warnings"] = [record.getMessage() for record in heard.buffer]


def used_graphs(seen: dict, device: str) -> bool:
    return not seen["warnings"] and (seen["replays"] > 0 or device == "cpu")


def weights_of(learner: Learner) -> torch.Tensor:
    """Those that are tested, with batch norm's statistics."""
    tensors = learner.model_to_test().state_dict().values()
    return torch.cat([tensor.flatten().cpu() for tensor in tensors if tensor.is_floating_point()])


def agreement(settings: dict, device: str) -> dict:
    """The device's plain run against the CPU's, and the engine's against that."""
    runs = [
        MAKER.make(settings | {"device": where, "engine": engine})[0]
        for where, engine in (("cpu", "plain"), (device, "plain"), (device, "graph"))
    ]
    weights, flops, spec = [], set(), runs[0].spec
    # By default, convolutions on recent cards keep only 10 bits.
    exact = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    with watched() as seen, repeatable_process(1), exact:
        for run in runs:
            start = weights_of(learner := Learner(run))
            train(learner, Checkpoints())
            weights.append(weights_of(learner))
            flops.add(learner.network.cost.totals["flops"])
    on_cpu, plain, graph = weights
    from_cpu, from_plain = (float(gap.norm() / (on_cpu - start).norm()) for gap in (plain - on_cpu, graph - plain))
    is_exact = (spec.model, spec.optimizer, spec.precision) == ("mlp", "sgd", "float32") and spec.method != "generative"
    reason = why_not_captured(runs[-1])
    passed = from_cpu < (TIGHT if is_exact else LOOSE) and from_plain < TIGHT and len(flops) == 1
    passed &= "needs the CPU" in reason if reason else used_graphs(seen, device)
    gaps = {"from_cpu": float(f"{from_cpu:.2g}"), "graph_from_plain": float(f"{from_plain:.2g}")}
    return {"passed": passed, **gaps, **seen} | ({"a_step_at_a_time": reason} if reason else {})


def as_a_group(runs: list[Run]) -> list[dict]:
    with tempfile.TemporaryDirectory() as out, Runner(Execution(Path(out), jobs=1), raises=True) as runner:
        results = runner.train(runs).results
    return [results[run.id] for run in runs]


def group_agreement(settings: dict) -> dict:
    """Runs side by side on their streams against the same runs alone. Both are deterministic, so they must be equal."""
    selects = ("random", "entropy", "mir", "max-loss")
    runs = [
        MAKER.make(settings | {"engine": "graph", "select": choice, "seed": n})[0] for choice in selects for n in (0, 1)
    ]
    with watched() as seen:
        pairs = zip(as_a_group(runs), (execute(run, Checkpoints()).result for run in runs), strict=True)
        unequal = [
            a["id"]
            for a, b in pairs
            if a["status"] != "finished" or a["items"] != b["items"] or a["replay"] != b["replay"]
        ]
    return {"passed": not unequal and used_graphs(seen, settings["device"]), "unequal": unequal, **seen}


def failed_capture(device: str) -> dict:
    """A planted wait for the host, in a step that is being captured, must leave the plain result."""

    def waiting(work):
        return capture(lambda: (torch.ones(1, device=device).item(), work())[1])

    capture, settings = CAPTURES["cuda"], {"select": "mir", "samples_per_task": 60, "device": device}
    with mock.patch.dict(CAPTURES, cuda=waiting), watched() as seen:
        graph, plain = (
            execute(MAKER.make(settings | {"engine": choice})[0], Checkpoints()).result for choice in ("graph", "plain")
        )
    return {"passed": len(seen["warnings"]) == 1 and graph["items"] == plain["items"], **seen}


def killed_and_resumed(device: str) -> dict:
    command = [sys.executable, "-m", "replaybench", "run", "--select", "mir", "--device", device, "--save-model"]
    command += ["--set", "engine=graph", "--set", "momentum=0.5", "--checkpoint-every", "0", "--out"]
    with tempfile.TemporaryDirectory() as scratch:
        whole, cut = Path(scratch, "whole"), Path(scratch, "cut")
        with subprocess.Popen([*command, cut], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            saves: set[int] = set()
            while len(saves) < 5 and process.poll() is None:
                saves |= {path.stat().st_mtime_ns for path in cut.glob("checkpoints/mir-*.ckpt")}
                time.sleep(0.005)
            process.kill()
        was_cut = not list(cut.glob("runs/*.json")) and len(saves) >= 5
        for out in (whole, cut):
            subprocess.run([*command, out], check=True, stdout=subprocess.DEVNULL, timeout=60)
        first, second = (next(out.glob("files/*/model.pt")).read_bytes() for out in (whole, cut))
    return {"passed": was_cut and first == second, "was_cut": was_cut}


def speed(settings: dict, group: int) -> dict:
    """Seconds of training alone; for the group, of the whole call with its set-up and testing."""

    def alone(**more) -> dict:
        return execute(MAKER.make(settings | more)[0], Checkpoints()).result

    alone(samples_per_task=20)
    with watched() as seen:
        single = {
            "plain_s": alone(),
            "graph_s": alone(engine="graph"),
            "bf16_s": alone(engine="graph", precision="bf16"),
        }
        # A different seed each, so that none is spared its first task.
        runs, started = (
            [MAKER.make(settings | {"engine": "graph", "seed": n})[0] for n in range(group)],
            time.perf_counter(),
        )
        results = as_a_group(runs)
        found = {"group_s": time.perf_counter() - started}
    found |= {name: result["cost"]["train_s"] for name, result in single.items()}
    found["one_run_times_plain"] = found["plain_s"] / found["graph_s"]
    found["group_times_plain"] = group * found["plain_s"] / found["group_s"]
    finished = all(result["status"] == "finished" for result in (*results, *single.values()))
    figures = {name: round(value, 2) for name, value in found.items()}
    return {"passed": finished and used_graphs(seen, settings["device"]), "group": group, **figures, **seen}


def avalanche_speed(settings: dict) -> dict:
    return {"passed": True, "avalanche_s": round(in_avalanche(MAKER.make(settings)[0], online=True).seconds, 2)}


def checks(device: str) -> dict[str, Callable[[], dict]]:
    """The most telling come first, in case time runs out."""
    on_gpu = device != "cpu"
    stream = {"data": images(500 if on_gpu else 10), "device": device}
    agreements = {name: partial(agreement, settings, device) for name, settings in cases().items()}
    found = {name: agreements[name] for name in ("select=random", "select=mir", "resnet18, mir")}
    found["a group against its runs alone"] = partial(
        group_agreement, stream | {"samples_per_task": 200 if on_gpu else 10}
    )
    found |= {
        f"speed of {choice}": partial(speed, stream | {"select": choice}, 16 if on_gpu else 2)
        for choice in ("random", "mir")
    }
    found |= agreements | {"killed and resumed": partial(killed_and_resumed, device)}
    found["speed of kmeans"] = partial(speed, stream | {"select": "kmeans"}, 4 if on_gpu else 2)
    if importlib.util.find_spec("avalanche"):
        found |= {
            f"Avalanche's {choice}": partial(avalanche_speed, stream | {"select": choice})
            for choice in ("random", "mir")
        }
    return found | ({"a failed capture": partial(failed_capture, device)} if on_gpu else {})
