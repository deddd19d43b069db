"""Trains on five synthetic classes and then on five others, with and without replay. Needs replaybench[lightning].

python examples/finetune_lightning.py
"""

import lightning
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from replaybench import ReplayBuffer
from replaybench.integrations.lightning import ReplayCallback


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch):
        x, y = batch
        return cross_entropy(self(x), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def clusters(classes, n):
    y = torch.tensor(classes).repeat(n // len(classes))
    return TensorDataset(torch.randn(len(y), 20) + 4 * torch.eye(20)[y], y)


def accuracies(replays):
    torch.manual_seed(0)
    model, buffer, tasks = Classifier(), ReplayBuffer(200), (range(5), range(5, 10))
    for classes in tasks:
        # The buffer is empty during the first fit, and takes each fit's samples when that ends.
        callbacks = [ReplayCallback(replay_buffer=buffer, replay_share=0.25)] if replays else []
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_epochs=2, devices=1, callbacks=callbacks, logger=False, **quiet)
        trainer.fit(model, DataLoader(clusters(classes, 1000), 24, shuffle=True))
    tests = (clusters(classes, 1000).tensors for classes in tasks)
    return [(model(x).argmax(1) == y).float().mean().item() for x, y in tests]


if __name__ == "__main__":
    for name, replays in (("No replay", False), ("25% replayed", True)):
        old, new = accuracies(replays)
        print(f"{name}: {old:.1%} on the old classes, {new:.1%} on the new")
