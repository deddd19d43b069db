"""Prints the table of docs/performance.md. Needs MNIST and CIFAR-10, which are found or downloaded as usual."""

import argparse
import os
import platform
from functools import partial

import torch

from benchmarks import commands, finetuning, libraries, scaling, strategies, tables
from replaybench.allocator import keep_freed_memory

GROUPS = {
    "mnist": [partial(libraries.run, "mnist"), strategies.run_mnist],
    "cifar10": [partial(libraries.run, "cifar10"), strategies.run_cifar10],
    "puzzles": [strategies.run_puzzles],
    "scaling": [scaling.run],
    "trainer": [finetuning.run_trainer],
    "storage": [finetuning.run_storage],
    "tables": [tables.run],
    "help": [commands.run_help],
    "jobs": [commands.run_jobs],
}

parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__)
parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; the default is all")
parser.add_argument("--repeats", type=int, default=3)
arguments = parser.parse_args()
if unknown := set(arguments.groups) - set(GROUPS):
    parser.error(f"unknown group: {', '.join(unknown)}")

torch.set_num_threads(1)
keep_freed_memory()  # The command does this for itself; here the rivals get it too.
print(f"{platform.machine()}, {os.cpu_count()} cores, torch {torch.__version__}, medians of {arguments.repeats}\n")
print("| Work | Measured | Value | Target | |\n|---|---|---:|---|---|")
for group in arguments.groups or GROUPS:
    for measure in GROUPS[group]:
        measure(arguments.repeats)
