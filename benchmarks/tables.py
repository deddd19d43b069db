"""The memory that loading a large CSV takes. Linux only, for its count of a process's peak."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random

from benchmarks.timing import show

_BYTES = 30_000_000
# The small table goes first, since the readers import libraries on use.
_LOAD = """
import re, sys
from pathlib import Path
from replaybench.allocator import keep_freed_memory
from replaybench.data.sources import load

def status(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

keep_freed_memory()
load(sys.argv[1])
before = status("VmRSS")
load(sys.argv[2])
print(status("VmHWM") - before)
"""


def _person(draws: Random) -> list[str]:
    name, age = f'"Doe, Zoë {draws.getrandbits(32):x}"', str(draws.randrange(90)) * (draws.random() < 0.9)
    return [name, draws.choice(["male", "female"]), age, f"{500 * draws.random():.2f}", draws.choice("SCQ")]


_ROWS = {
    "300 numbers": lambda draws: [f"{draws.uniform(-3, 3):.5f}" for _ in range(300)],
    "784 pixels": lambda draws: [str(draws.getrandbits(8)) if draws.random() < 0.2 else "0" for _ in range(784)],
    "4 numbers": lambda draws: [f"{draws.random():.4f}" for _ in range(4)],
    "names, categories and gaps": _person,
}


def run(repeats: int) -> None:
    """Each is loaded once, whatever the repeats."""
    for name, row in _ROWS.items():
        with tempfile.TemporaryDirectory() as folder:
            paths = [_write(Path(folder, f"{size}.csv"), row, size) for size in (50_000, _BYTES)]
            environment = os.environ | {"REPLAYBENCH_CACHE": folder}
            peak = int(subprocess.check_output([sys.executable, "-c", _LOAD, *paths], env=environment))
        show(f"Loading a CSV of {name}: added memory / file", f"{peak / 1e6:.0f} MB / 30 MB", peak / _BYTES, at_most=4)


def _write(path: Path, row, size: int) -> Path:
    draws = Random(0)
    with path.open("wb") as file:
        written = file.write("".join(f"x{index}," for index in range(len(row(draws)))).encode() + b"label\n")
        while written < size:
            written += file.write(",".join([*row(draws), draws.choice("01")]).encode() + b"\n")
    return path
