"""The colour recipe of `--preset best` in a plain PyTorch loop. Run it to see it learn a made-up stream."""

import numpy as np
import torch
from torch import nn

from replaybench import ReplayBuffer, parts


def learn(trunk, head, stream, steps):
    """Trains on batches (x, y) that arrive once, and returns a function from images to classes."""
    model = nn.Sequential(trunk, head)
    optimizer = parts.Muon(model.parameters())  # Without batch norm after each convolution, use SGD at 0.03.
    # For small grey images: SGD, select="loss", plain cross-entropy, and several updates per batch.
    buffer, rng = ReplayBuffer(500, select="random", seed=0), np.random.default_rng(0)
    average = parts.AveragedWeights(model, rate=min(0.5, 25 / steps))
    seen = torch.empty(0, dtype=torch.long)

    for x, y in stream:
        seen = torch.cat([seen, y]).unique()
        old_x, old_y = buffer.sample(25, model=model) if len(buffer) else (x[:0], y[:0])
        logits = model(parts.crop_and_flip(torch.cat([x, old_x]), rng, crop=x.shape[-1] // 8))
        loss = parts.restricted_cross_entropy(logits[: len(x)], y, classes=y)
        if len(old_y):
            loss = loss + parts.restricted_cross_entropy(logits[len(x) :], old_y, classes=seen)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        average.update()
        buffer.add((x, y))

    stored_x, stored_y = buffer.samples()
    features = parts.reestimate_norm(average.model, stored_x)[0].requires_grad_(False)
    nearest = parts.NearestClassMean(features(stored_x), stored_y)
    return lambda images: nearest(features(images))


def main():
    torch.manual_seed(0)
    tints = torch.cat([torch.eye(3), -torch.eye(3)])[:, :, None, None] / 2

    def images_of(y):
        return tints[y] + torch.randn(len(y), 3, 16, 16)

    labels = [2 * task + torch.randint(2, (10,)) for task in range(3) for _ in range(20)]
    trunk = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    classify = learn(trunk, nn.Linear(16, 6), ((images_of(y), y) for y in labels), steps=len(labels))
    test = torch.arange(300) % 6
    return (classify(images_of(test)) == test).float().mean().item()


if __name__ == "__main__":
    print(f"accuracy on all six classes: {main():.3f}")
