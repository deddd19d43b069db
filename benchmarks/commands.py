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
_PRODUCTS = """
import timeit, torch
torch.set_num_threads(1)
x, weights = torch.randn(50, 784), torch.randn(400, 784)
print(timeit.timeit(lambda: x @ weights.T, number=6000))
"""


def run_help(repeats: int) -> None:
    show("`--help`", "seconds", in_turns({"help": partial(_seconds, "--help")}, repeats)["help"], at_most=0.4)


def run_jobs(repeats: int) -> None:
    """The comparisons run once each, whatever the repeats, since they take minutes."""
    serial, parallel = _comparison("--jobs", "1", "--threads", "1"), _comparison("--jobs", "2")
    show(
        "12 strategies x 20 seeds: 1 job / 2 jobs",
        f"{serial:.0f} s / {parallel:.0f} s",
        serial / parallel,
        at_least=1.8,
    )
    # Two virtual cores can be the two threads of one real core.
    turns = {"alone": partial(_products_seconds, 1), "together": partial(_products_seconds, 2)}
    alone, together = in_turns(turns, repeats).values()
    show(
        "The machine's own limit: two processes of bare products",
        f"2 x {alone:.2f} s / {together:.2f} s",
        2 * alone / together,
    )


def _products_seconds(processes: int) -> float:
    running = [subprocess.Popen([sys.executable, "-c", _PRODUCTS], stdout=subprocess.PIPE) for _ in range(processes)]
    return max(float(process.communicate()[0]) for process in running)


def _comparison(*options: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        return _seconds("compare", "--data", "mnist", "--select", STRATEGIES, "--seeds", "20", "--out", out, *options)


def _seconds(*arguments: str) -> float:
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "replaybench", *arguments], check=True, capture_output=True, env=environment)
    return time.perf_counter() - start
