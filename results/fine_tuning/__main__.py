"""Runs one task's arms. REPLAYBENCH_DATA names a folder with banking77/, general/ and text/gsm8k/."""

import argparse
from importlib import import_module
from typing import Any

import replaybench
from results.fine_tuning.tasks import TASKS

# Chosen on validation data; docs/fine-tuning.md says how.
RATES = {
    "banking77": {"full": 3e-4, "lora": 3e-3},
    "gsm8k": {"full": 1e-4, "lora": 1e-3},
    "base": {"full": 3e-4, "lora": 1e-3, "gentler": 1e-4},
}


def train(seed: int, **arm: Any) -> dict[str, float]:
    """`judge` would copy an imported function for each run, and the runs would then share no loaded models.

    So it does not see the training code either: after changing that, delete the output folder.
    """
    return import_module("results.fine_tuning.training").train(seed, **arm)


def arms_of(task: str) -> dict[str, dict[str, Any]]:
    full, lora = ({"task": task, "part": "test", "rate": RATES[task][kind]} for kind in ("full", "lora"))
    arms = {
        "self-replay": full | {"replay": "self"},
        "plain": full,
        "averaged": full | {"averaged": True},
        "LoRA": lora | {"lora": True},
        "people's texts": full | {"replay": "people"},
        "untuned": full | {"rate": 0.0},
    }
    if rate := RATES[task].get("gentler"):
        arms["plain, at its own best rate"] = full | {"rate": rate}
    return arms


parser = argparse.ArgumentParser(prog="python -m results.fine_tuning", description=__doc__)
parser.add_argument("task", choices=TASKS)
task = parser.parse_args().task
replaybench.judge(
    train, arms_of(task), metric="changed", higher_is_better=False, seeds=5, jobs=1, out=f"results/tuning-{task}"
)
