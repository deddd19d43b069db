"""Replay for any LightningModule. It uses public hooks only."""

import os
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from replaybench.errors import ReplayBenchError, check_type, shown, whole
from replaybench.integrations.host import Host, count
from replaybench.integrations.joining import Joiner
from replaybench.integrations.mixing import Mixer, checked_padding
from replaybench.memory.buffer import ReplayBuffer
from replaybench.memory.padding import Side
from replaybench.selection.access import Access
from replaybench.selection.isolation import isolated
from replaybench.selection.strategies import Select, takes

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.core.hooks import DataHooks
except ModuleNotFoundError as error:
    remedy = "install it with: pip install 'replaybench[lightning]'"
    raise ModuleNotFoundError(f"{error}; {remedy}", name=error.name) from error

__all__ = ["ReplayCallback"]


class ReplayCallback(Callback):
    """Adds replayed samples to every training batch, before `training_step` sees it.

    Args:
        replay_dataset: Old samples like the training loader's: a list, a Dataset or a stream.
        replay_buffer: In place of `replay_dataset`. When training ends it is offered the new samples.
        replay_share: The share of trained samples that are replayed ones.
        replay_select: The strategy that draws from `replay_dataset`; by default, "random".
        replay_loss: `replay_loss(module, batch)` gives one loss per item, for strategies and for the logs.
        replay_pad: As `ReplayBuffer`'s `pad`; by default, the buffer's.
        replay_pad_side: By default, the side on which the collator is seen to pad.
        replay_seed: Fixes what is drawn from `replay_dataset`.
    """

    def __init__(
        self,
        *,
        replay_dataset: Any = None,
        replay_buffer: ReplayBuffer | None = None,
        replay_share: float = 0.25,
        replay_select: Select | None = None,
        replay_loss: Callable[[nn.Module, Any], Tensor] | None = None,
        replay_pad: Mapping[Any, float] | None = None,
        replay_pad_side: Side | None = None,
        replay_seed: int = 0,
    ) -> None:
        if replay_loss is not None and not (callable(replay_loss) and takes(replay_loss, 2)):
            raise ReplayBenchError(f"replay_loss must be a function of (module, batch), not {shown(replay_loss)}")
        if replay_dataset is None and replay_buffer is None:
            raise ReplayBenchError("give either replay_dataset or replay_buffer")
        self._mixer = Mixer(replay_dataset, replay_buffer, replay_share, replay_select)
        self._loss = replay_loss or self._mixer.buffer._memory.access.loss
        self._pad, self._side = checked_padding(replay_pad, replay_pad_side)
        self._seed = whole("replay_seed", replay_seed, 0)
        self._is_fitting = self._has_started = False
        self._loaded: list[Mapping[str, Any]] | None = None
        self._latest: Any = None
        self._process = os.getpid()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_fitting, self._loaded = stage == "fit", None
        if not self._is_fitting or self._mixer.dataset is not None:
            return
        if os.getpid() != self._process:
            raise ReplayBenchError(
                "ddp_fork and ddp_spawn would fill copies of the replay_buffer and leave yours as it was; "
                'use strategy="ddp", or a replay_dataset'
            )
        if trainer.reload_dataloaders_every_n_epochs:
            raise ReplayBenchError(
                "a replay_buffer stores one loader's samples, so reload_dataloaders_every_n_epochs would lose some; "
                "call fit once for each loader, or use a replay_dataset"
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loader: Any = trainer.train_dataloader
        if not (hasattr(loader, "dataset") and hasattr(loader, "collate_fn")):
            raise ReplayBenchError(f"replay needs one training DataLoader, not a {type(loader).__name__}")
        collate, prepare = partial(_collated, trainer), partial(_as_a_new_batch, trainer)
        processes = trainer.world_size
        self._mixer.start(
            Host(loader.dataset, collate, prepare, self._seed, trainer.global_rank, processes, self._loss)
        )
        if self._loaded is not None:
            if len(self._loaded) != processes:
                raise ReplayBenchError(f"the checkpoint was saved by {len(self._loaded)} processes, not {processes}")
            self._mixer.load_state_dict(self._loaded[trainer.global_rank])
        self._joiner = Joiner(self._mixer, self._pad, self._side)
        if storer := self._mixer.storer:
            storer.check_sampled_whole(loader)
            storer.start_padding(self._joiner.padding)
            storer.check_storable(storer.examples())
        self._has_started, self._loaded, self._latest = True, None, None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # Lightning ignores what a callback returns, so the batch itself has to change.
        if not isinstance(batch, list | MutableMapping):
            raise ReplayBenchError(f"replay cannot add to a {type(batch).__name__}; make each batch a list or a dict")
        mixer, optimizer = self._mixer, trainer.optimizers[0] if len(trainer.optimizers) == 1 else None
        if mixer.storer:
            mixer.storer.check_shapes(batch, self._joiner.padding)
        n = count(batch)
        with trainer.precision_plugin.forward_context():
            picks = mixer.draw(n, batch, pl_module, optimizer, largest_pass=n)
        if picks:
            (self._latest,) = mixer.batches_of([picks])
            mixed = self._joiner.joined(batch, self._latest)
            if isinstance(batch, list):
                batch[:] = mixed
            else:
                batch.update(mixed)
        self._log(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._mixer.store_new_samples()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._loaded is not None:  # A fit that resumes at its end calls neither of these hooks.
            self.on_train_start(trainer, pl_module)
            self.on_train_end(trainer, pl_module)

    def state_dict(self) -> dict[str, Any]:
        if not self._has_started:
            return {}
        # Lightning calls this in every process but saves only the first one's result, so all states are gathered.
        state = self._mixer.state_dict()
        states = [state] * self._mixer.host.processes
        if len(states) > 1:
            distributed.all_gather_object(states, state)
        return {"processes": states}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_type("state_dict", state_dict, Mapping, "a dict")
        if self._is_fitting:
            self._loaded = state_dict["processes"]

    def _log(self, trainer: Trainer, module: LightningModule) -> None:
        module.log("replay_share", self._mixer.replayed_share, on_step=True, on_epoch=False)
        every = trainer.log_every_n_steps
        # The loss of training_step is one number for the whole batch, so this takes a pass of its own.
        if self._loss and self._latest is not None and every and (trainer.global_step + 1) % every == 0:
            with isolated(module), torch.no_grad(), trainer.precision_plugin.forward_context():
                losses = Access(loss=self._loss).losses_of(module, self._latest, count(self._latest))
            module.log("replay_loss", losses.float().mean(), on_step=True, on_epoch=False)


def _collated(trainer: Trainer, rows: list[Any]) -> Any:
    loader: Any = trainer.train_dataloader  # It may have been reloaded since training started.
    return loader.collate_fn(rows)


def _as_a_new_batch(trainer: Trainer, batch: Any) -> Any:
    """Applies the hooks that Lightning runs between the loader and a callback. A data module's hook has priority."""
    datamodule = getattr(trainer, "datamodule", None)
    hook = getattr(datamodule, "on_before_batch_transfer", None)
    if getattr(hook, "__func__", hook) in (None, DataHooks.on_before_batch_transfer):
        hook = trainer.lightning_module.on_before_batch_transfer
    assert hook is not None
    return trainer.strategy.batch_to_device(hook(trainer.precision_plugin.convert_input(batch), 0), dataloader_idx=0)
