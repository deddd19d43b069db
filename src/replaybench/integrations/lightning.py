"""Replay for any LightningModule. It uses public hooks only."""

from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from replaybench.errors import ReplayBenchError, check_type, shown, whole
from replaybench.integrations.mixing import Host, Mixer, checked_padding, count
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
        replay_dataset: Old samples, in the form of the training loader's data set.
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
        self._mixer = Mixer(replay_dataset, replay_buffer, replay_share, replay_select)
        self._loss = replay_loss or self._mixer.buffer._memory.access.loss
        self._pad, self._side = checked_padding(replay_pad, replay_pad_side)
        self._seed = whole("replay_seed", replay_seed, 0)
        self._is_fitting = self._has_started = False
        self._loaded: list[Mapping[str, Any]] | None = None
        self._latest: list[Any] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_fitting, self._loaded = stage == "fit", None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loader: Any = trainer.train_dataloader
        if not (hasattr(loader, "dataset") and hasattr(loader, "collate_fn")):
            raise ReplayBenchError(f"replay needs one training DataLoader, not a {type(loader).__name__}")
        prepare, processes = partial(_as_a_new_batch, trainer), trainer.world_size
        host = Host(loader.dataset, loader.collate_fn, prepare, self._seed, trainer.global_rank, processes, self._loss)
        self._mixer.start(host)
        if self._loaded is not None:
            if len(self._loaded) != processes:
                raise ReplayBenchError(f"the checkpoint was saved by {len(self._loaded)} processes, not {processes}")
            self._mixer.load_state_dict(self._loaded[trainer.global_rank])
        self._mixer.check_sampled_whole(loader)
        self._mixer.start_padding(self._pad, self._side)
        self._mixer.check_storable()
        self._has_started, self._loaded, self._latest = True, None, []

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # Lightning ignores what a callback returns, so the batch itself has to change.
        if not isinstance(batch, list | MutableMapping):
            raise ReplayBenchError(f"replay cannot add to a {type(batch).__name__}; make each batch a list or a dict")
        mixer, optimizer = self._mixer, trainer.optimizers[0] if len(trainer.optimizers) == 1 else None
        with trainer.precision_plugin.forward_context():
            drawn = mixer.draw(batch, pl_module, optimizer)
        mixed = mixer.joined(batch, drawn)
        if isinstance(batch, list):
            batch[:] = mixed
        else:
            batch.update(mixed)
        self._latest = drawn or self._latest
        self._log(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._mixer.store_new_samples()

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
        if self._loss and self._latest and every and (trainer.global_step + 1) % every == 0:
            with isolated(module), torch.no_grad(), trainer.precision_plugin.forward_context():
                losses = [Access(loss=self._loss).losses_of(module, old, count(old)) for old in self._latest]
            module.log("replay_loss", torch.cat(losses).float().mean(), on_step=True, on_epoch=False)


def _as_a_new_batch(trainer: Trainer, batch: Any) -> Any:
    """Applies the hooks that Lightning runs between the loader and a callback. A data module's hook has priority."""
    datamodule = getattr(trainer, "datamodule", None)
    hook = getattr(datamodule, "on_before_batch_transfer", None)
    if getattr(hook, "__func__", hook) in (None, DataHooks.on_before_batch_transfer):
        hook = trainer.lightning_module.on_before_batch_transfer
    assert hook is not None
    return trainer.strategy.batch_to_device(hook(trainer.precision_plugin.convert_input(batch), 0), dataloader_idx=0)
