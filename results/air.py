"""How often Rel-AIR's front end counts a generated test panel's objects right, and a sheet of its crops."""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from replaybench.data.dataset import TEST
from replaybench.raven.air_training import as_ink, front_end_of
from replaybench.raven.data import CONFIGURATIONS
from replaybench.raven.data.problems import make_problem
from replaybench.raven.networks.air import cropped, shrunk
from replaybench.running.maker import RunMaker
from results.tables import grid

parser = argparse.ArgumentParser(prog="python -m results.air", description=__doc__)
parser.add_argument("sheet", type=Path, help="the picture to write")
parser.add_argument("--steps", type=int, help="air_steps")
arguments = parser.parse_args()

settings = {"data": "raven-generated", "image_size": 40, "model": "rel-air", "air_steps": arguments.steps}
run, _ = RunMaker().make(settings | {"device": "cpu"})
dataset, front_end = run.dataset, front_end_of(run)

table, pictures = [], []
for task, configuration in enumerate(CONFIGURATIONS):
    rows = np.flatnonzero(dataset.task == task)
    numbers = np.flatnonzero(dataset.part[rows] == TEST)
    x = as_ink(dataset.take(rows[numbers]), run.device)
    panels = (panel for k in numbers for panel in make_problem(configuration, int(k), 0).panels)
    truth = torch.tensor([sum(map(len, panel)) for panel in panels])
    poses = front_end.poses_in(x)
    found = poses[..., 0].count_nonzero(2).flatten()
    told = front_end.airs[configuration.name](shrunk(x.flatten(0, 1))).counts
    shares = (f"{100 * (counts == truth).float().mean():.1f}" for counts in (found, told, truth.mode().values))
    table.append([configuration.name, *shares])
    panels, poses = x[:4, :1], poses[:4, 0]
    crops = cropped(panels, poses, x.shape[2:]).where(poses[..., :1, None] != 0, 0)
    pictures.append(torch.cat([panels, crops], 1))

print(grid(["Configuration", "Counted right, %", "If told the configuration", "By the commonest count"], table))
framed = functional.pad(torch.cat(pictures), (1, 1, 1, 1), value=0.5).transpose(1, 2).flatten(2).flatten(0, 1)
Image.fromarray((255 * (1 - framed)).round().byte().numpy()).save(arguments.sheet)
