"""From row numbers to scaled, augmented batches on the device."""

from collections.abc import Iterable
from dataclasses import replace
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from replaybench.data.dataset import Dataset
from replaybench.data.repeats import Repeated
from replaybench.methods.base import Batch
from replaybench.methods.source import Augmentation
from replaybench.parts import cropped_and_flipped, draw_crops_and_flips, draw_warps, warped
from replaybench.selection.arrays import Array, counting
from replaybench.selection.pool import Items, Pool
from replaybench.spec import Spec
from replaybench.targets import Target
from replaybench.training.distortions import cutmixed, distorted, draw_cutmix, draw_distortions
from replaybench.training.scaling import Scaling, moved

_CONTEXT_PANELS = 8
_LARGEST_HOST_COPY = 1 << 30


class Inputs:
    def __init__(
        self,
        dataset: Dataset,
        spec: Spec,
        device: torch.device,
        training_rows: list[np.ndarray],
        target: Target,
        is_linear: bool,
    ) -> None:
        """`training_rows` holds each task's. For a learner that `is_linear`, outliers are not tamed."""
        self._is_sequence = target.is_sequence
        self.dataset, self.spec, self.device = dataset, spec, device
        self.scaling = Scaling(dataset.kind, tames=not is_linear)
        self.from_pixels, self.to_pixels = self.scaling.from_pixels, self.scaling.to_pixels
        self.augments = dataset.kind == "puzzles" or spec.alters_images
        self._labels, self._targets = dataset.y.astype(np.int64), target.of(dataset)
        self._learns_labels = np.array_equal(self._labels, self._targets)
        self._resident = resident_copy(dataset, device) if device.type == "cuda" and fits_on(dataset, device) else None
        self.is_on_device = False
        self._origins = self.on_device(dataset.origins) if isinstance(dataset, Repeated) else None
        if dataset.kind == "images" and dataset.x.shape[1] == 3:
            colours = np.array([spec.pixel_mean, spec.pixel_std], np.float32)
            self.scaling.colour_mean, self.scaling.colour_spread = self.on_device(colours[..., None, None])
        # The moments for each task. Captured graphs refer to those in use, so these change in place.
        self.feature_moments: Tensor | None = None
        fill = gap_values(dataset, training_rows[0]) if dataset.kind == "features" else None
        self.scaling.fill = None if fill is None else self.on_device(fill)
        if dataset.kind == "features" and spec.standardize:
            by_task = (filled(dataset.take(np.sort(rows)), fill) for rows in training_rows)
            self.feature_moments = self.on_device(moments_so_far(by_task))
            self.scaling.moments = self.feature_moments[0].clone()
        self._quantities = self._targets
        self._target_moments = None
        self.target_scale: np.ndarray | None = None  # The targets' means and spreads that are in use.
        self._target_unit: Tensor | None = None
        if target.is_standardized:
            self._target_moments = moments_so_far(self._quantities[rows] for rows in training_rows)
            self._overall_spread = moments_so_far([self._quantities[dataset.is_training]])[0, 1]
        self.standardize_for(0)

    def standardize_for(self, task: int) -> None:
        """From now on, standardises by this task's training samples and all earlier ones.

        A network that carries on must keep the first task's scale, since a new one would pass for forgetting.
        """
        if self.scaling.moments is not None and self.feature_moments is not None:
            self.scaling.moments.copy_(self.feature_moments[task])
        if self._target_moments is not None:
            mean, spread = self.target_scale = self._target_moments[task]
            self._targets = (self._quantities - mean) / spread
            self._target_unit = self.on_device(spread / self._overall_spread)
            if self.is_on_device:
                self._resident_targets.copy_(self.on_device(self._targets))

    def in_reported_units(self, outputs: Tensor) -> Tensor:
        """Losses must compare across tasks and runs, so their unit is the spread of all training targets."""
        return outputs if self._target_unit is None else outputs * self._target_unit

    def keep_on_device(self) -> None:
        """Copies the data to the device, after which rows may be given as tensors there."""
        self._resident, self.is_on_device = resident_copy(self.dataset, self.device), True
        self._resident_labels, self._resident_targets = self.on_device(self._labels), self.on_device(self._targets)

    def on_device(self, values: Array) -> Tensor:
        if isinstance(values, Tensor):
            return values
        tensor = torch.from_numpy(values)
        # Only CUDA has read the array by the time that a non-blocking copy returns.
        return tensor if self.device.type == "cpu" else tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def labels(self, rows: Array) -> Array:
        return (self._resident_labels if isinstance(rows, Tensor) else self._labels)[rows]

    def targets(self, rows: Array) -> Array:
        return (self._resident_targets if isinstance(rows, Tensor) else self._targets)[rows]

    def bytes_of(self, rows: np.ndarray) -> int:
        """What it takes to keep these samples as the data holds them, with their targets and without padding."""
        dataset = self.dataset
        values = (dataset.take(rows) >= 0).sum() if dataset.kind == "tokens" else len(rows) * dataset.x[0].size
        return int(values * dataset.x.itemsize + (not self._is_sequence) * self._targets[rows].nbytes)

    def x(self, rows: Array) -> Tensor:
        if self._resident is not None:
            raw = self._from_resident(self._resident, self.on_device(rows))
        elif self.dataset.kind == "images" and self.device.type == "cpu":
            # On small batches, each of torch's calls costs more than NumPy's whole conversion.
            return self.from_pixels(torch.from_numpy(np.divide(self.dataset.take(rows), 255, dtype=np.float32)))
        else:
            raw = self.on_device(self.dataset.take(rows))
        return self.scaling(raw)

    def _from_resident(self, samples: Tensor, rows: Tensor) -> Tensor:
        """What the data set's `take` gives, from the copy on the device."""
        if self._origins is None:
            return samples[rows]
        return moved(samples[rows % len(samples)], self._origins[rows // len(samples)])

    def samples(self, rows: Array) -> tuple[Tensor, Tensor]:
        return self.x(rows), self.on_device(self.targets(rows))

    def batch(self, rows: Array, augmentation: Augmentation | None = None) -> Batch:
        x, y = self.samples(rows)
        batch = Batch(x, y, y if self._learns_labels else self.on_device(self.labels(rows)), rows=rows)
        return self.augmented(batch, augmentation) if augmentation else batch

    def pool(self, rows: Array, **columns: Array) -> Pool:
        """The slots of this pool are positions in `rows`."""
        columns["label"] = self.labels(rows)
        items = Items(lambda at: self.samples(rows[at]), columns, targets=lambda at: _tensor(self.targets(rows[at])))
        return Pool(items, counting(len(rows), rows))

    def pool_of(self, batch: Batch) -> Pool:
        def load(positions: Array) -> tuple[Tensor, Tensor]:
            index = self.on_device(positions)
            return batch.x.index_select(0, index), batch.y[index]

        labels: Array = batch.labels if isinstance(batch.rows, Tensor) else batch.labels.cpu().numpy()
        items = Items(load, {"label": labels}, targets=lambda at: batch.y[self.on_device(at)])
        return Pool(items, counting(len(batch), labels))

    def draw_augmentation(self, n: int, rng: Generator | None) -> Augmentation:
        if rng is None:
            return {}
        if self.dataset.kind == "puzzles":
            return {"order": rng.random((n, self.dataset.x.shape[1] - _CONTEXT_PANELS)).argsort(1)}
        spec, (channels, height, width) = self.spec, self.dataset.x.shape[1:]
        drawn = draw_crops_and_flips(rng, n, spec.crop, spec.flip)
        drawn |= {"warps": draw_warps(rng, n, spec.warp)} if spec.warp else {}
        drawn |= draw_distortions(rng, n, channels) if spec.distort else {}
        return drawn | (draw_cutmix(rng, n, height, width, spec.cutmix) if spec.cutmix else {})

    def augmented(self, batch: Batch, augmentation: Augmentation) -> Batch:
        drawn = {name: self.on_device(values) for name, values in augmentation.items()}
        if "order" not in drawn:
            return self._altered_images(batch, drawn)
        x, order = batch.x, drawn["order"]
        candidates = x[torch.arange(len(batch), device=self.device)[:, None], order + _CONTEXT_PANELS]
        x, y = torch.cat([x[:, :_CONTEXT_PANELS], candidates], 1), (order == batch.y[:, None]).long().argmax(1)
        return replace(batch, x=x, y=y, labels=y, order=order)

    def _altered_images(self, batch: Batch, drawn: dict[str, Tensor]) -> Batch:
        fills_black = self.spec.crop_fill == "black"  # A shift brings in zeros, which are black only before scaling.
        x, y = self.to_pixels(batch.x) if fills_black else batch.x, batch.y
        x = cropped_and_flipped(x, self.spec.crop, drawn.get("corners"), drawn.get("mirrored"))
        x = warped(x, drawn["warps"]) if "warps" in drawn else x
        x = self.from_pixels(x) if fills_black else x
        if "windows" in drawn:
            x = self.from_pixels(distorted(self.to_pixels(x), drawn["windows"], drawn["contrast"], drawn["colours"]))
        if "box" in drawn:
            x, y = cutmixed(x, y, len(self.dataset.class_names), drawn["box"], drawn["partners"])
        return replace(batch, x=x, y=y)


def blank_pair(dataset: Dataset) -> Tensor:
    """Two inputs to try a model on and to price it by. Texts are of the mean length, since padding is not counted."""
    if dataset.kind != "tokens":
        return torch.zeros(2, *dataset.x.shape[1:])
    sample = dataset.take(slice(None, None, -(-len(dataset.x) // 10_000)))
    return torch.zeros(2, max(1, round((sample >= 0).sum(1).mean())), dtype=torch.long)


def _tensor(values: Array) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(values)


def in_stored_order(batch: Batch, logits: Tensor) -> Tensor:
    """A puzzle's logits follow its candidates, which every draw shuffles."""
    return logits if batch.order is None else logits.scatter(1, batch.order, logits)


def in_drawn_order(batch: Batch, logits: Tensor) -> Tensor:
    return logits if batch.order is None else logits.gather(1, batch.order)


def fits_on(dataset: Dataset, device: torch.device) -> bool:
    """Whether a copy of all the samples leaves room for many runs."""
    room = torch.cuda.get_device_properties(device).total_memory // 4 if device.type == "cuda" else _LARGEST_HOST_COPY
    return dataset.x.nbytes <= room


_COPIES: WeakValueDictionary[tuple[str, torch.device], Tensor] = WeakValueDictionary()


def resident_copy(dataset: Dataset, device: torch.device) -> Tensor:
    """The data set's samples on the device. All the runs of this process share one copy."""
    dataset = dataset.source if isinstance(dataset, Repeated) else dataset
    if (resident := _COPIES.get((dataset.checksum, device))) is None:
        resident = torch.empty(dataset.x.shape, dtype=torch.from_numpy(dataset.take(slice(1))).dtype, device=device)
        # These copies block until they are done, so runs on other CUDA streams can read the result at once.
        for start in range(0, len(resident), 1024):
            resident[start : start + 1024] = torch.from_numpy(dataset.take(slice(start, start + 1024)))
        _COPIES[dataset.checksum, device] = resident
    return resident


def moments_so_far(tasks: Iterable[np.ndarray]) -> np.ndarray:
    """Shaped (tasks, 2, columns): each column's mean and spread over that task's rows and all earlier ones.

    Later tasks are left out, since a learner cannot know them yet.
    """
    count, mean, squares, moments = 0, np.zeros(()), np.zeros(()), []
    for values in tasks:
        gap, share = values.mean(0, dtype=np.float64) - mean, len(values) / (count + len(values))
        squares = squares + len(values) * values.var(0, dtype=np.float64) + gap**2 * count * share
        count, mean = count + len(values), mean + gap * share
        spread = np.sqrt(squares / count)
        moments.append([mean, np.where(spread > 0, spread, 1)])
    return np.array(moments, np.float32)


def gap_values(dataset: Dataset, rows: np.ndarray) -> np.ndarray | None:
    """Each column's median over these rows, or 0 where they have no value. None if the data has no gap.

    Gaps are stored as NaN, since only a run knows which rows arrive first.
    """
    gapped = np.flatnonzero(np.isnan(np.asarray(dataset.x).min(axis=0)))
    return medians(dataset, rows, gapped) if len(gapped) else None


def medians(dataset: Dataset, rows: np.ndarray, columns: Iterable[int]) -> np.ndarray:
    samples, values = dataset.take(np.sort(rows)), np.zeros(dataset.x.shape[1], np.float32)
    for column in columns:
        known = samples[~np.isnan(samples[:, column]), column]
        values[column] = np.median(known.astype(np.float64)) if len(known) else 0
    return values


def filled(samples: np.ndarray, values: np.ndarray | None) -> np.ndarray:
    return samples if values is None else np.where(np.isnan(samples), values, samples)
