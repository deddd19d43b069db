"""Generative replay: no sample of an earlier task is stored."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from replaybench.errors import Diverged, check_name
from replaybench.memory.memory import loose_pool
from replaybench.methods.base import Batch, new_share
from replaybench.methods.source import RunNetwork, Source, StepPlan, Usage
from replaybench.models.gan import GAN, WassersteinGAN
from replaybench.models.generators import ImageGenerator, Objective
from replaybench.models.vae import VAE
from replaybench.part_state import bytes_in
from replaybench.selection.access import Access
from replaybench.selection.isolation import evaluation_copy, seed_global_generators
from replaybench.selection.lookahead import Stepped
from replaybench.selection.strategies import Strategy

GENERATORS: dict[str, type[ImageGenerator]] = {"vae": VAE, "gan": GAN, "wgan-gp": WassersteinGAN}
_PICTURES_PER_TASK = 16

Labelled = tuple[Tensor, Tensor]


def generator_of(name: str) -> type[ImageGenerator]:
    check_name("generator", name, GENERATORS)
    return GENERATORS[name]


class GeneratorSource(Source):
    """A frozen copy of the generator, from the end of the last task, makes the samples.

    A conditional generator is told their classes. Otherwise a frozen copy of the classifier labels them.
    """

    def __init__(self, network: RunNetwork, strategy: Strategy) -> None:
        self.network, self.spec, self.inputs, self.strategy = network, network.spec, network.inputs, strategy
        spec, dataset, device = self.spec, network.dataset, self.inputs.device
        self.usage: Usage = Usage(dataset, len(network.tasks))
        seed_global_generators(network.streams.at("generator weights"))
        classes = len(dataset.class_names) if spec.conditional else 0
        self.generator = GENERATORS[spec.generator](spec, dataset.x.shape[1:], classes, dataset.is_small_and_grey)
        fused = (spec.fast_paths and device.type != "mps") or None
        weights = self.generator.to(device).parameters()
        self.optimizer = torch.optim.Adam(weights, self.generator.lr, self.generator.betas, fused=fused)
        self._objectives = self.generator.objectives()
        self.frozen: nn.ModuleDict | None = None
        self.steps = 0
        self.passed = 0  # New samples in this task's updates, which pace the generator's own budget.
        self.replayed: list[Tensor] = []  # The last images of each task's replay, for the picture.
        self._generated: Labelled | None = None
        self._first_task = np.zeros(len(dataset.class_names), np.int64)
        for number, task in reversed(list(enumerate(network.tasks))):
            self._first_task[task.classes] = number
        # The classes that were trained on before each task.
        trained = [np.unique(self.inputs.labels(task.train)) for task in network.tasks]
        self._learned = [np.unique(np.concatenate(trained[: max(1, n)])) for n in range(len(trained))]
        self._set_prices()

    def draw(self, plan: StepPlan, new: Batch, stepped: Stepped | None) -> list[Batch]:
        if self.frozen is None:
            return []
        task, view = plan.task, self.network.view(new, stepped)
        streams, cost, k = self.network.streams, self.network.cost, self.spec.replay_batch
        assert self.spec.candidates != "all"
        codes, labels = self._requests(task, self.spec.candidates, streams.at("candidates", self.steps))
        if self.strategy.name == "random":  # Its choice is the first k candidates, so the rest need not be decoded.
            codes, labels = codes[:k], labels[:k]
        for kind in ("decode",) if self.spec.conditional else ("decode", "forward"):
            cost.count(kind, k)
            cost.count_selection(kind, len(codes) - k)
        x = self._decoded(codes, labels)
        if not self.spec.conditional:
            with torch.no_grad():
                unseen = self.inputs.on_device(self._first_task >= task)
                logits = self.frozen["classifier"](x).masked_fill(unseen, -torch.inf)
            labels = logits.argmax(1)
        with cost.selecting:
            candidates = loose_pool((x, labels), Access())
            candidates.items.step = self.steps
            rng = streams.at("selection", self.steps)
            chosen = self.strategy.rule(candidates, k, view, rng)
        self.usage.record(chosen.labels, np.maximum(0, task - self._first_task[chosen.labels]), None)
        x, labels = chosen.samples
        self._generated = x, labels
        if len(self.replayed) < task:
            self.replayed.append(x[:0])
        self.replayed[-1] = torch.cat([x, self.replayed[-1]])[:_PICTURES_PER_TASK]
        y = logits[self.inputs.on_device(chosen.slots)].softmax(1) if self.spec.soft_labels else labels
        augmentation = self.inputs.draw_augmentation(len(labels), plan.rng)
        return [self.inputs.augmented(Batch(x, y, labels), augmentation)]

    def learn(self, plan: StepPlan, new: Batch, old: list[Batch]) -> None:
        # The generator sees no augmentation, which would add up from one generation to the next.
        if self.spec.generator_steps == "stream":
            self._train_beside(plan.task, new.rows, self._generated if old else None)
        else:
            self._spend_budget(plan.task, len(new))
        self.steps += 1

    def absorb(self, task: int, rows: np.ndarray, epochs: int) -> None:
        if self.spec.generator_steps != "stream":
            self._spend_budget(task, len(rows) * self.spec.updates * self.spec.epochs)
            return
        for epoch in range(epochs):
            shuffled = self.network.streams.at("generator order", epoch).permutation(rows)
            for start in range(0, len(rows), self.spec.base_batch):
                self._train_beside(task, shuffled[start : start + self.spec.base_batch], None)
                self.steps += 1

    def end_task(self, task: int) -> None:
        if not all(weight.isfinite().all() for weight in self.generator.parameters()):
            raise Diverged("the generator's weights are NaN or infinite")
        self.passed = 0
        self._freeze()

    def stored_bytes(self) -> int:
        return bytes_in([self.generator.state_dict(), self.frozen and self.frozen.state_dict()])

    def pictures(self) -> dict[str, np.ndarray]:
        """The paper's figures 4 and 5, a row per task: replayed samples, and held-out images with reconstructions."""
        grids: dict[str, list[Tensor]] = {}
        for task in self.network.tasks[: None if self.spec.generator_steps == "stream" else -1]:
            spread = task.test[np.linspace(0, len(task.test) - 1, _PICTURES_PER_TASK // 2).astype(int)]
            x, labels = self.inputs.samples(spread)
            with torch.no_grad():
                rebuilt = self.generator.reconstruct(pixels := self.inputs.to_pixels(x), labels)
            if rebuilt is not None:
                grids.setdefault("reconstructions.png", []).append(torch.stack([pixels, rebuilt], 1).flatten(0, 1))
        if self.replayed:
            width = min(map(len, self.replayed))
            grids["generated.png"] = [self.inputs.to_pixels(row[:width]) for row in self.replayed]
        return {name: (torch.stack(grid) * 255).round().byte().cpu().numpy() for name, grid in grids.items()}

    def state(self) -> dict[str, Any]:
        return {
            self.spec.generator: self.generator.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "frozen": self.frozen and self.frozen.state_dict(),
            "steps": self.steps,
            "passed": self.passed,
            "replayed": self.replayed,
            "usage": self.usage.state(),
        }

    def load(self, state: dict[str, Any]) -> None:
        self.generator.load_state_dict(state[self.spec.generator])
        self.optimizer.load_state_dict(state["optimizer"])
        self.usage.load(state["usage"])
        self.steps, self.passed = state["steps"], state.get("passed", 0)
        self.replayed = [row.to(self.inputs.device) for row in state["replayed"]]
        if state["frozen"]:
            self._freeze().load_state_dict(state["frozen"])

    def _freeze(self) -> nn.ModuleDict:
        labeller = {} if self.spec.conditional else {"classifier": evaluation_copy(self.network.model)}
        self.frozen = nn.ModuleDict({self.spec.generator: evaluation_copy(self.generator), **labeller})
        return self.frozen

    def _requests(self, task: int, n: int, rng: Generator) -> Labelled:
        """Codes, and classes drawn evenly from those of the earlier tasks."""
        codes, classes = self.generator.noise(n, rng, self.inputs.device), self._learned[task]
        return codes, self.inputs.on_device(classes[rng.integers(len(classes), size=n)])

    @torch.no_grad()
    def _decoded(self, codes: Tensor, labels: Tensor) -> Tensor:
        assert self.frozen is not None
        return self.inputs.from_pixels(self.frozen[self.spec.generator].decode(codes, labels))  # type: ignore[operator]

    def _train_beside(self, task: int, rows: np.ndarray, old: Labelled | None) -> None:
        share = new_share(self.spec.loss_scale, len(rows), len(old[0]), task) if old else 1
        self._train(self.steps, rows, old, share)

    def _spend_budget(self, task: int, samples: int) -> None:
        """Takes the share of `generator_steps` that these samples are of the task, on batches from the whole task.

        Nothing reads the generator before the task ends, so this equals training it then. Spreading the steps out
        lets a run be stopped, resumed and timed at any point.
        """
        spec, network, rows = self.spec, self.network, self.network.tasks[task].train
        assert spec.generator_steps != "stream"
        if task + 1 == len(network.tasks):  # No task would replay it.
            return
        share = new_share(spec.loss_scale, spec.batch, spec.replay_batch, task) if task else 1
        n_new = min(max(1, round(share * spec.generator_batch)), spec.generator_batch - bool(task))
        whole, before, self.passed = len(rows) * spec.updates * spec.epochs, self.passed, self.passed + samples
        first, last = (spec.generator_steps * (task * whole + passed) // whole for passed in (before, self.passed))
        for number in range(first, last):
            rng, old = network.streams.at("generator batch", number), None
            if task:
                codes, labels = self._requests(task, spec.generator_batch - n_new, rng)
                old = self._decoded(codes, labels), labels
                network.cost.count("decode", len(codes))
            self._train(number, rows[rng.integers(len(rows), size=n_new)], old, share)

    def _train(self, number: int, rows: np.ndarray, old: Labelled | None, share: float) -> None:
        """The rows weigh `share`, and the generated samples the rest."""
        x, labels = self.inputs.samples(rows)
        if old:
            x, labels = torch.cat([x, old[0]]), torch.cat([labels, old[1]])
        pixels, rng = self.inputs.to_pixels(x), self.network.streams.at("generator", number)
        for name, objective in self._objectives.items():
            if (number + 1) % objective.every == 0:
                losses = objective.losses(pixels, labels, rng)
                loss = losses[: len(rows)].mean()
                loss = losses[len(rows) :].mean().lerp(loss, share) if old else loss
                loss.backward(inputs=objective.weights)
                self.optimizer.step()
                for weight in objective.weights:
                    weight.grad = None
                self.network.cost.count(name, len(x))
        self.generator.after_step()

    def _set_prices(self) -> None:
        cost, rng = self.network.cost, self.network.streams.at("generator")
        codes, labels = self._requests(0, 1, rng)

        def gradients(objective: Objective) -> None:
            objective.losses(pixels, labels, rng).backward(inputs=objective.weights)

        cost.measure("decode", lambda: self.generator.decode(codes, labels))
        pixels = self.generator.decode(codes, labels).detach()
        for name, objective in self._objectives.items():
            cost.measure(name, partial(gradients, objective))
        self.generator.zero_grad()
