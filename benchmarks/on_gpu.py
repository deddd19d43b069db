"""Checks every part on CUDA against the CPU, kills and resumes a run, and times the graph engine."""

import argparse
import importlib.util
import json
import logging
import subprocess
import sys
import tempfile
import time
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
import torch

from benchmarks.contenders import in_avalanche
from replaybench.errors import Interrupted, one_line
from replaybench.experiments.comparison import EVERY_STRATEGY
from replaybench.memory.policies import POLICIES
from replaybench.methods.table import LOSSES, METHODS
from replaybench.running.execution import Execution
from replaybench.running.maker import RunMaker
from replaybench.running.process_state import own_process_state
from replaybench.running.result import execute
from replaybench.running.runner import Runner
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.engine.capturable import why_not_captured
from replaybench.training.learner import Learner
from replaybench.training.loop import train

MAKER = RunMaker()
SECONDS = 440  # With start-up and a last item under way, within 8 minutes.
# Of the distance that training moved the weights. Rounding may flip a close pick, which moves them by a few percent.
TOLERANCE = 0.1
PAPERS_STEPS = 8 * 15 * 4875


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
        **{f"loss={name}": digits | {"loss": name, "crop": 1, "replay_batch": 10} for name in LOSSES},
        **{f"keep={name}": digits | {"keep": name, "memory": 40} for name in POLICIES},
        "adam, averaged": digits | {"optimizer": "adam", "lr": 1e-4, "select": "mir", "average": 0.1},
        "bf16": digits | {"precision": "bf16"},
        "resnet18, mir": resnet | {"select": "mir", "scoring_norm": "update"},
        "resnet18, preset best": resnet | {"preset": "best", "replay_batch": 10},
        "puzzles": puzzles | {"select": "min-margin", "base_epochs": 1},
    }


def weights_of(learner: Learner) -> torch.Tensor:
    return torch.cat([weight.detach().flatten().cpu() for weight in learner.network.model.parameters()])


def agreement(settings: dict, device: str) -> dict:
    """The device's plain run against the CPU's, and the engine's against that."""
    runs = [
        MAKER.make(settings | {"device": where, "engine": engine})[0]
        for where, engine in (("cpu", "plain"), (device, "plain"), (device, "graph"))
    ]
    heard, log, weights, flops = BufferingHandler(100), logging.getLogger("replaybench"), [], set()
    log.addHandler(heard)
    try:
        # By default, convolutions on recent cards keep only 10 bits.
        with own_process_state(1), torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            for run in runs:
                start = weights_of(learner := Learner(run))
                train(learner, Checkpoints())
                weights.append(weights_of(learner))
                flops.add(learner.network.cost.totals["flops"])
    finally:
        log.removeHandler(heard)
    on_cpu, plain, graph = weights
    gaps = {"from_cpu": plain - on_cpu, "graph_from_plain": graph - plain}
    found = {name: float(f"{gap.norm() / (on_cpu - start).norm():.2g}") for name, gap in gaps.items()}
    warnings = [record.getMessage() for record in heard.buffer if record.levelno >= logging.WARNING]
    passed = all(gap < TOLERANCE for gap in found.values()) and len(flops) == 1 and not warnings
    return {"passed": passed, **found, "a_step_at_a_time": why_not_captured(runs[-1]), "warnings": warnings}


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
            subprocess.run([*command, out], check=True, capture_output=True, timeout=60)
        first, second = (next(out.glob("files/*/model.pt")).read_bytes() for out in (whole, cut))
    return {"passed": was_cut and first == second, "was_cut": was_cut}


def speed(settings: dict, group: int, deadline: float) -> dict:
    """Seconds of training alone; for the group, of the whole call with its set-up and testing."""

    def seconds(**more) -> float:
        checkpoints = Checkpoints(should_stop=lambda: time.monotonic() > deadline)
        return execute(MAKER.make(settings | more)[0], checkpoints).result["cost"]["train_s"]

    seconds(samples_per_task=20)
    found = {"plain_s": seconds(), "graph_s": seconds(engine="graph")}
    found["graph_bf16_s"] = seconds(engine="graph", precision="bf16")
    # A different seed each, so that none is spared its first task.
    runs = [MAKER.make(settings | {"engine": "graph", "seed": seed})[0] for seed in range(group)]
    with tempfile.TemporaryDirectory() as out, Runner(Execution(Path(out), jobs=1), deadline, raises=True) as runner:
        started = time.perf_counter()
        if len(runner.train(runs).results) < group:
            raise Interrupted
        found["group_s"] = time.perf_counter() - started
    steps = sum(len(task.train) for task in runs[0].tasks) / runs[0].spec.batch
    found["one_run_times_plain"] = found["plain_s"] / found["graph_s"]
    found["group_times_plain"] = group * found["plain_s"] / found["group_s"]
    found["minutes_for_120_cifar10_runs"] = found["group_s"] / (group * steps) * PAPERS_STEPS / 60
    return {"passed": True, "group": group} | {name: round(value, 2) for name, value in found.items()}


def avalanche_speed(settings: dict) -> dict:
    work = in_avalanche(MAKER.make(settings)[0], online=True)
    return {"passed": True, "avalanche_s": round(work.seconds, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-benchmark.json"))
    parser.add_argument("--device", default="cuda", help="cpu tries this script itself on a tiny stream")
    arguments = parser.parse_args()
    device, on_gpu, deadline = arguments.device, arguments.device.startswith("cuda"), time.monotonic() + SECONDS
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    stream, group = {"data": images(500 if on_gpu else 10), "device": device}, 16 if on_gpu else 2
    items = {name: partial(agreement, settings, device) for name, settings in cases().items()}
    items["killed and resumed"] = partial(killed_and_resumed, device)
    for select in ("random", "mir"):
        items[f"speed of {select}"] = partial(speed, stream | {"select": select}, group, deadline)
    if importlib.util.find_spec("avalanche"):
        for select in ("random", "mir"):
            items[f"Avalanche's {select}"] = partial(avalanche_speed, stream | {"select": select})

    found = {}
    for name, measure in items.items():
        try:
            if time.monotonic() > deadline:
                raise Interrupted
            found[name] = measure()
        except Interrupted:
            found[name] = {"passed": False, "error": "out of time"}
        except Exception as error:
            found[name] = {"passed": False, "error": one_line(error)}
        print(name, found[name], flush=True)
        # Written as it goes, since a CUDA fault can end the process.
        passed = len(found) == len(items) and all(item["passed"] for item in found.values())
        hardware = torch.cuda.get_device_name(device) if on_gpu else "cpu"
        report = {"format": 1, "passed": passed, "device": hardware, "torch": torch.__version__, **found}
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in report.items())
        arguments.out.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"{'Passed' if passed else 'FAILED'} on {hardware}: {arguments.out}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
