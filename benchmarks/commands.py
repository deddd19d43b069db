"""Whole commands, start-up and report included."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

from benchmarks.timing import in_turns, show

STRATEGIES = "random,kmeans,coreset,mir," + ",".join(
    f"{score}:{end}" for score in ("entropy", "confidence", "margin", "bald") for end in ("hard", "easy")
)


def run_help(repeats: int) -> None:
    show("`--help`", "seconds", in_turns({"help": partial(_seconds, "--help")}, repeats)["help"], at_most=0.4)


def run_jobs(repeats: int) -> None:
    """Once each, whatever the repeats: these take minutes."""
    serial, parallel = _comparison("--jobs", "1", "--threads", "1"), _comparison("--jobs", "2")
    show(
        "12 strategies x 20 seeds: 1 job / 2 jobs",
        f"{serial:.0f} s / {parallel:.0f} s",
        serial / parallel,
        at_least=1.8,
    )


def _comparison(*options: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        return _seconds("compare", "--data", "mnist", "--select", STRATEGIES, "--seeds", "20", "--out", out, *options)


def _seconds(*arguments: str) -> float:
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "replaybench", *arguments], check=True, capture_output=True, env=environment)
    return time.perf_counter() - start
