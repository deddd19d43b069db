"""From row numbers to scaled, augmented batches on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from replaybench.data.dataset import Dataset
from replaybench.parts import crop_and_flip
from replaybench.selection.pool import Pool, Shelf
from replaybench.spec import Spec

_CONTEXT_PANELS = 8


@dataclass
class Batch:
    x: Tensor
    y: Tensor
    rows: np.ndarray | None = None
    pool: Pool | None = None  # The slots that it was drawn from.
    targets: Tensor | None = None  # Logits from the past: stored for DER++, or a frozen classifier's.
    order: Tensor | None = None  # For puzzles, which stored candidate stands at each position.
    logits: Tensor = None  # type: ignore[assignment]  # Set by the step's forward pass.

    def __len__(self) -> int:
        return self.y.shape[0]

    def stored_order_logits(self) -> Tensor:
        logits = self.logits.detach()
        return logits if self.order is None else logits.scatter(1, self.order, logits)


class Inputs:
    def __init__(self, dataset: Dataset, spec: Spec, device: torch.device, training_rows: np.ndarray) -> None:
        self.dataset, self.spec, self.device = dataset, spec, device
        self.is_colour = dataset.kind == "images" and dataset.x.shape[1] == 3
        self.augments = dataset.kind == "puzzles" or bool(spec.crop or spec.flip)
        self._labels = dataset.y.astype(np.int64)
        self._resident = _resident_copy(dataset, device)
        self._moments = None
        if dataset.kind == "features" and spec.standardize:
            values = dataset.take(np.sort(training_rows))
            spread = values.std(0, dtype=np.float64)
            moments = np.stack([values.mean(0, dtype=np.float64), np.where(spread > 0, spread, 1)])
            self._moments = self.on_device(moments.astype(np.float32))

    def on_device(self, values: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(values)
        # Only CUDA promises to read the host's memory before this returns.
        return tensor if self.device.type == "cpu" else tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def labels(self, rows: np.ndarray) -> np.ndarray:
        return self._labels[rows]

    def x(self, rows: np.ndarray) -> Tensor:
        if self.dataset.kind == "images" and self.device.type == "cpu":
            # On small batches, each of torch's calls costs more than NumPy's whole conversion.
            return self.from_pixels(torch.from_numpy(np.divide(self.dataset.take(rows), 255, dtype=np.float32)))
        raw = (
            self.on_device(self.dataset.take(rows)) if self._resident is None else self._resident[self.on_device(rows)]
        )
        if self.dataset.kind == "features":
            return raw if self._moments is None else (raw - self._moments[0]) / self._moments[1]
        if self.dataset.kind == "puzzles":
            return (255 - raw).float().div_(255)
        return self.from_pixels(raw.float().div_(255))

    def from_pixels(self, pixels: Tensor) -> Tensor:
        """Grey images are in [0, 1], and colour ones in [-1, 1]."""
        return pixels * 2 - 1 if self.is_colour else pixels

    def to_pixels(self, x: Tensor) -> Tensor:
        return (x + 1) / 2 if self.is_colour else x

    def batch(self, rows: np.ndarray) -> Batch:
        return Batch(self.x(rows), self.on_device(self.labels(rows)), rows)

    def pool(self, rows: np.ndarray) -> Pool:
        def load(rows: np.ndarray) -> tuple[Tensor, Tensor]:
            return self.x(rows), self.on_device(self.labels(rows))

        return Pool(Shelf(load, {"label": self._labels}), rows)

    def augmented(self, batch: Batch, rng: Generator | None) -> Batch:
        if rng is None:
            return batch
        x, y, targets, order = batch.x, batch.y, batch.targets, None
        if self.dataset.kind == "puzzles":
            order = self.on_device(rng.random((len(batch), x.shape[1] - _CONTEXT_PANELS)).argsort(1))
            candidates = x[torch.arange(len(batch), device=self.device)[:, None], order + _CONTEXT_PANELS]
            x, y = torch.cat([x[:, :_CONTEXT_PANELS], candidates], 1), (order == y[:, None]).long().argmax(1)
            targets = targets if targets is None else targets.gather(1, order)
        else:
            x = crop_and_flip(x, rng, self.spec.crop, self.spec.flip)
        return Batch(x, y, batch.rows, batch.pool, targets, order)


def _resident_copy(dataset: Dataset, device: torch.device) -> Tensor | None:
    """On CUDA the whole set stays on the device, if it leaves room for other runs."""
    if device.type != "cuda" or dataset.x.nbytes > torch.cuda.mem_get_info(device)[0] // 4:
        return None
    resident = torch.empty(dataset.x.shape, dtype=torch.from_numpy(dataset.take(slice(1))).dtype, device=device)
    for start in range(0, len(resident), 1024):
        resident[start : start + 1024] = torch.from_numpy(dataset.take(slice(start, start + 1024)))
    return resident
