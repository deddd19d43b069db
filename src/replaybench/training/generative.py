"""Generative replay: no real sample is stored."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from replaybench.errors import Diverged
from replaybench.memory.memory import loose_pool
from replaybench.methods.base import Batch, new_share
from replaybench.methods.table import Parts
from replaybench.models.vae import VAE
from replaybench.selection.access import Access
from replaybench.selection.isolation import evaluation_copy, seed_global_generators
from replaybench.selection.lookahead import Stepped
from replaybench.settings.traits import is_small_and_grey
from replaybench.training.cost import bytes_in, flops_of
from replaybench.training.network import Network
from replaybench.training.plan import Array, StepPlan
from replaybench.training.source import Source
from replaybench.training.usage import Usage

_PICTURES_PER_TASK = 16


class GeneratorSource(Source):
    """Frozen copies of the VAE and the classifier, from the end of the last task, make samples and label them."""

    needs_host = True

    def __init__(self, network: Network, parts: Parts) -> None:
        super().__init__(network)
        self.strategy, dataset = self._controlled(parts.strategy), network.dataset
        self.usage: Usage = Usage(dataset, len(network.tasks))
        seed_global_generators(network.streams.at("generator weights"))
        self.vae = VAE(dataset.x.shape[1:], self.spec.vae_latent, not is_small_and_grey(dataset)).to(self.inputs.device)
        fused = (self.spec.fast_paths and self.inputs.device.type != "mps") or None
        self.optimizer = torch.optim.Adam(self.vae.parameters(), self.spec.vae_lr, fused=fused)
        self.frozen: nn.ModuleDict | None = None
        self.steps = 0
        self.replayed: list[Tensor] = []  # The last images of each task's replay, for the picture.
        self._generated: Tensor | None = None
        self._first_task = np.zeros(len(dataset.class_names), np.int64)
        for number, task in reversed(list(enumerate(network.tasks))):
            self._first_task[task.classes] = number
        codes = self._noise(1, network.streams.at("generator"))
        network.cost.prices["decode"] = flops_of(lambda: self.vae.decode(codes))
        network.cost.prices["vae"] = flops_of(lambda: self.vae(self.vae.decode(codes).detach(), codes).backward())
        network.cost.prices["vae"] -= network.cost.prices["decode"]

    def draw(self, plan: StepPlan, count: int, new: Batch, stepped: Stepped | None) -> tuple[list[Batch], list[Array]]:
        if self.frozen is None:
            return [], []
        task, view = plan.task, self.network.view(partial(self.inputs.pool_of, new), stepped)
        streams, cost, k = self.network.streams, self.network.cost, self.spec.replay_batch
        assert self.spec.candidates != "all"
        # Random replay's choice is the first k candidates, so the rest need not be decoded.
        codes = self._noise(self.spec.candidates, streams.at("candidates", self.steps))
        codes = codes[:k] if self.strategy.name == "random" else codes
        for kind in ("decode", "forward"):
            cost.count(kind, k)
            cost.count_selection(kind, len(codes) - k)
        with torch.no_grad():
            x = self.inputs.from_pixels(self.frozen.get_submodule("vae").decode(codes))  # type: ignore[operator]
            unseen = self.inputs.on_device(self._first_task >= task)
            logits = self.frozen["classifier"](x).masked_fill(unseen, -torch.inf)
        with cost.selecting:
            candidates = loose_pool((x, logits.argmax(1)), Access())
            candidates.items.step = self.steps
            rng = streams.at("selection", self.steps)
            chosen = self.strategy.rule(candidates, k, view, rng)
        self.usage.record(chosen.labels, np.maximum(0, task - self._first_task[chosen.labels]), None)
        self._generated, labels = chosen.samples
        assert self._generated is not None
        if len(self.replayed) < task:
            self.replayed.append(x[:0])
        self.replayed[-1] = torch.cat([self._generated, self.replayed[-1]])[:_PICTURES_PER_TASK]
        y = logits[self.inputs.on_device(chosen.slots)].softmax(1) if self.spec.soft_labels else labels
        augmentation = self.inputs.draw_augmentation(len(labels), plan.rng)
        return [self.inputs.augmented(Batch(self._generated, y, labels), augmentation)], []

    def learn(self, plan: StepPlan, new: Batch, old: list[Batch]) -> None:
        # The VAE sees no augmentation, which would add up from one generation to the next.
        self._train_vae(plan.task, new.rows, self._generated if old else None)

    def absorb(self, task: int, rows: np.ndarray, epochs: int) -> None:
        for epoch in range(epochs):
            shuffled = self.network.streams.at("generator order", epoch).permutation(rows)
            for start in range(0, len(rows), self.spec.base_batch):
                self._train_vae(task, shuffled[start : start + self.spec.base_batch], None)

    def end_task(self, task: int) -> None:
        if not all(weight.isfinite().all() for weight in self.vae.parameters()):
            raise Diverged("the VAE's weights are NaN or infinite")
        self._freeze()

    def stored_bytes(self) -> int:
        return bytes_in([self.vae.state_dict(), self.frozen and self.frozen.state_dict()])

    def pictures(self) -> dict[str, np.ndarray]:
        """The paper's figures 4 and 5, a row per task: replayed samples, and held-out images with reconstructions."""
        rows = []
        for task in self.network.tasks:
            spread = task.test[np.linspace(0, len(task.test) - 1, _PICTURES_PER_TASK // 2).astype(int)]
            pixels = self.inputs.to_pixels(self.inputs.x(spread))
            with torch.no_grad():
                rows.append(torch.stack([pixels, self.vae.reconstruct(pixels)], 1).flatten(0, 1))
        grids = {"reconstructions.png": rows}
        if self.replayed:
            width = min(map(len, self.replayed))
            grids["generated.png"] = [self.inputs.to_pixels(row[:width]) for row in self.replayed]
        return {name: (torch.stack(grid) * 255).round().byte().cpu().numpy() for name, grid in grids.items()}

    def state(self) -> dict[str, Any]:
        return {
            "vae": self.vae.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "frozen": self.frozen and self.frozen.state_dict(),
            "steps": self.steps,
            "replayed": self.replayed,
            "usage": self.usage.state(),
        }

    def load(self, state: dict[str, Any]) -> None:
        self.vae.load_state_dict(state["vae"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.usage.load(state["usage"])
        self.steps, self.replayed = state["steps"], [row.to(self.inputs.device) for row in state["replayed"]]
        if state["frozen"]:
            self._freeze().load_state_dict(state["frozen"])

    def _freeze(self) -> nn.ModuleDict:
        self.frozen = nn.ModuleDict(
            {"vae": evaluation_copy(self.vae), "classifier": evaluation_copy(self.network.model)}
        )
        return self.frozen

    def _train_vae(self, task: int, rows: np.ndarray, generated: Tensor | None) -> None:
        x = self.inputs.x(rows) if generated is None else torch.cat([self.inputs.x(rows), generated])
        noise = self._noise(len(x), self.network.streams.at("generator", self.steps))
        losses = self.vae(self.inputs.to_pixels(x), noise)
        loss = losses[: len(rows)].mean()
        if generated is not None:
            share = new_share(self.spec.loss_scale, len(rows), len(generated), task)
            loss = losses[len(rows) :].mean().lerp(loss, share)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.network.cost.count("vae", len(x))
        self.steps += 1

    def _noise(self, n: int, rng: Generator) -> Tensor:
        return self.inputs.on_device(rng.standard_normal((n, self.spec.vae_latent), np.float32))
