"""Checks every part on CUDA against the CPU, kills and resumes a run, and times the graph engine."""

import argparse
import json
import multiprocessing
import sys
import time
from pathlib import Path

import torch

from benchmarks.gpu_checks import checks
from replaybench.errors import one_line

SECONDS, SECONDS_FOR_ONE = 455, 120  # With start-up, within 8 minutes.


def work(device: str, names: list[str], pipe) -> None:
    """Ends at the first error, since a CUDA fault outlasts the work that caused it."""
    every = checks(device)
    for name in names:
        try:
            pipe.send(every[name]())
        except Exception as error:
            pipe.send({"passed": False, "error": one_line(error)})
            raise


def supervised(device: str, names: list[str], deadline: float):
    """Each check's findings, from a process that is replaced after a fault or a hang."""
    spawning, process = multiprocessing.get_context("spawn"), None
    for position, name in enumerate(names):
        if process is None and time.monotonic() < deadline:
            ours, theirs = spawning.Pipe(duplex=False)
            process = spawning.Process(target=work, args=(device, names[position:], theirs), daemon=True)
            process.start()
            theirs.close()
        found = {"passed": False, "error": "out of time"}
        try:
            if process and ours.poll(max(0, min(SECONDS_FOR_ONE, deadline - time.monotonic()))):
                found = ours.recv()
        except EOFError:
            found = {"passed": False, "error": "its process died"}
        if process and "error" in found:
            process.join(1)  # For its traceback.
            process.kill()
            process = None
        yield name, found


def main() -> None:
    deadline, parser = time.monotonic() + SECONDS, argparse.ArgumentParser(prog="benchmarks/gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-benchmark.json"))
    parser.add_argument("--only", default="", metavar="TEXT", help="only the checks with this in their name")
    parser.add_argument("--device", default="cuda", help="cpu tries this script itself on a tiny stream")
    arguments = parser.parse_args()
    device = arguments.device
    if device != "cpu" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    if not (names := [name for name in checks(device) if arguments.only in name]):
        parser.error(f"no check has {arguments.only!r} in its name")
    hardware, every = "cpu" if device == "cpu" else torch.cuda.get_device_name(device), {}
    for name, found in supervised(device, names, deadline):
        print(name, found, flush=True)
        every[name] = found
    passed = all(found["passed"] for found in every.values())
    report = {"format": 1, "passed": passed, "only": arguments.only, "device": hardware, "torch": torch.__version__}
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in (report | every).items())
    arguments.out.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"{'Passed' if passed else 'FAILED'} on {hardware}: {arguments.out}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
