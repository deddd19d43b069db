"""Replay in the Hugging Face Trainer: old samples take passes of their own, through its collator and its loss."""

import io
import json
import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from replaybench.errors import ReplayBenchError, check_type
from replaybench.files import write_atomically
from replaybench.integrations import trl_support
from replaybench.integrations.host import Host, is_stream
from replaybench.integrations.mixing import Mixer, check_same_side, checked_padding
from replaybench.integrations.storing import Storer
from replaybench.memory.buffer import ReplayBuffer
from replaybench.memory.padding import Padding, Side
from replaybench.selection.strategies import Select

try:
    from accelerate.utils import send_to_device  # type: ignore[import-untyped]
    from transformers import Trainer, TrainingArguments
    from transformers.trainer import TRAINER_STATE_NAME
    from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}; install it with: pip install 'replaybench[hf]'", name=error.name) from error

__all__ = ["ReplayMixin", "ReplayTrainer"]

_IGNORED = -100
_FILLS = {
    **dict.fromkeys(("labels", "shift_labels"), _IGNORED),
    **dict.fromkeys(("attention_mask", "decoder_attention_mask", "token_type_ids", "position_ids"), 0),
}
_Base = Trainer if TYPE_CHECKING else object


class ReplayMixin(_Base):  # type: ignore[misc, valid-type]
    """Trains on old samples in every step. It goes first: `class Mine(ReplayMixin, SFTTrainer)`.

    Args:
        replay_dataset: Old samples: a list, a Dataset or a stream.
        replay_buffer: In place of `replay_dataset`. When training ends it is offered the new samples.
        replay_share: The old samples' share of the trained samples, and of the loss.
        replay_select: The strategy that draws from `replay_dataset`; by default, "random".
        replay_pad: For a `replay_buffer`, padding values for keys that tokenizers do not make.
        replay_pad_side: For a `replay_buffer`; by default, that of the collator's tokenizer.
    """

    def __init__(
        self,
        *args: Any,
        replay_dataset: Any = None,
        replay_buffer: ReplayBuffer | None = None,
        replay_share: float = 0.25,
        replay_select: Select | None = None,
        replay_pad: Mapping[str, float] | None = None,
        replay_pad_side: Side | None = None,
        **kwargs: Any,
    ) -> None:
        self._mixer = Mixer(replay_dataset, replay_buffer, replay_share, replay_select)
        self._replay_pad, self._replay_pad_side = checked_padding(replay_pad, replay_pad_side)
        self._loader: Any = None  # Known from the first batch on.
        self._resumed_state: Mapping[str, Any] | None = None
        self._due_passes: list[tuple[Any, Any, float]] = []  # Each one's batch, count of items and scale.
        self._replay_weight = 0.0
        self._replay_losses: list[Tensor] = []  # Of the steps since the last log.
        settings = next((each for each in (*args, *kwargs.values()) if isinstance(each, TrainingArguments)), None)
        if replay_dataset is None or not trl_support.prepares_data(self, settings):
            super().__init__(*args, **kwargs)
            return
        # TRL prepares every evaluation set, so the old data is passed as one and then taken back.
        users_sets = kwargs.pop("eval_dataset", None)
        named = {} if users_sets is None else users_sets if isinstance(users_sets, dict) else {"eval": users_sets}
        old = {trl_support.OLD_DATA: trl_support.as_dataset(replay_dataset)}
        super().__init__(*args, eval_dataset=named | old, **kwargs)
        prepared: Any = self.eval_dataset  # type: ignore[has-type]
        self._mixer.dataset = prepared.pop(trl_support.OLD_DATA)
        self.eval_dataset = prepared if isinstance(users_sets, dict) else prepared.get("eval")
        if not is_stream(self._mixer.dataset) and not len(self._mixer.dataset):
            raise ReplayBenchError("no row of replay_dataset is left after TRL has prepared it; raise max_length")

    def _prepare_dataset(self, *args: Any, **kwargs: Any) -> Any:
        return trl_support.prepared(self, super()._prepare_dataset, *args, **kwargs)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        check_type("resume_from_checkpoint", resume_from_checkpoint, str | os.PathLike | bool | None, "a path or True")
        folder = resume_from_checkpoint
        if folder is True:
            folder = _last_whole_checkpoint(Path(self.args.output_dir))
        self._loader, self._resumed_state = None, _read_state(self._replay_file(folder)) if folder else None
        output = super().train(folder, *args, **kwargs)
        self._follow_loader()  # A run that resumes at its end reads no batch.
        self._resumed_state = None
        if not self.state.is_hyper_param_search:  # Every trial starts from the same buffer.
            self._mixer.store_new_samples()
        return output

    # A step

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, *args: Any, **kwargs: Any) -> Any:
        """Beside a step's new batches, plans its replay passes. Their number is the same in every process."""
        self._follow_loader()
        batches, new_items = super().get_batch_samples(epoch_iterator, num_batches, *args, **kwargs)
        self._due_passes = []
        if picks := [pick for batch in batches for pick in self._draw(batch)]:
            passes = -(-len(picks) // self._largest_pass)
            old = self._mixer.batches_of([picks[start::passes] for start in range(passes)])
            old, items = super().get_batch_samples(iter(old), passes, *args, **kwargs)
            # The Trainer scales each loss as one of len(batches), either by that number or by the count of items.
            scale = len(batches) / passes
            items = None if items is None else torch.as_tensor(items).clamp(min=1) * scale
            self._due_passes = [(batch, items, scale) for batch in old]
            # Where less than one sample is due in a step, a step that replays makes up for those that do not.
            self._replay_weight = self._mixer.share / min(1, self._mixer.due(self._batch_size * len(batches)))
        return batches, new_items

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Returns the new samples' loss alone, so that the logged loss compares with a plain Trainer's."""
        passes, self._due_passes = self._due_passes, []
        if passes:
            with self._before_the_last_pass(model), trl_support.metrics_unchanged(self):
                losses = [self._replay_pass(model, *each) for each in passes]
            self._replay_losses.append(torch.stack(losses).sum())
        with self._weighted(1 - self._mixer.share if self._mixer.has_old_samples else 1):
            return super().training_step(model, inputs, *args, **kwargs)

    def _replay_pass(self, model: nn.Module, batch: Any, items: Any, scale: float) -> Tensor:
        """Adds one old batch's gradient, and returns its part of the step's replay loss."""
        with self._weighted(self._replay_weight * scale):
            return super().training_step(model, batch, items).float() * scale

    @contextmanager
    def _weighted(self, weight: float) -> Iterator[None]:
        """Weighs the loss on its way to backward, which works whichever subclass computes it."""
        backward = self.accelerator.backward
        with patch.object(self.accelerator, "backward", lambda loss, **options: backward(weight * loss, **options)):
            yield

    @contextmanager
    def _before_the_last_pass(self, model: nn.Module) -> Iterator[None]:
        """Gradients only accumulate here. The step's last new batch shares them between the processes."""
        unshared = model.no_sync() if isinstance(model, DistributedDataParallel) else nullcontext()
        with unshared, patch.object(self.accelerator.gradient_state, "sync_gradients", False):
            yield

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs["replay_share"] = self._mixer.replayed_share
            if self._replay_losses:
                logs["replay_loss"] = self.accelerator.gather(torch.stack(self._replay_losses)).mean().item()
            self._replay_losses = []
        super().log(logs, *args, **kwargs)

    # Drawing

    def _follow_loader(self) -> None:
        """Starts afresh with each loader that is really trained on, as when auto_find_batch_size tries again."""
        loader = self.callback_handler.train_dataloader
        if loader is self._loader:
            return
        self._loader, self._replay_losses = loader, []
        # Only the collator knows what a batch's rows are, so a batch counts as full.
        sampler = getattr(loader, "batch_sampler", None)
        self._batch_size = self._largest_pass = getattr(sampler, "batch_size", None) or self.state.train_batch_size
        host = Host(
            # A stream in a loader may be this process's part only.
            new_dataset=self.train_dataset if is_stream(loader.dataset) else loader.dataset,
            collate=self._collate,
            prepare=lambda batch: send_to_device(batch, self.args.device),
            seed=self.args.seed,
            rank=self.args.process_index,
            processes=self.args.world_size,
            batch_loss=self._scoring_loss,
            forward=lambda model, batch: model(**batch)["logits"],
        )
        self._mixer.start(host)
        if self._resumed_state:
            self._mixer.load_state_dict(self._resumed_state)
        if self._mixer.storer:
            self._start_storing(self._mixer.storer)

    def _draw(self, batch: Any) -> list[Any]:
        if not isinstance(batch, Mapping):
            raise ReplayBenchError(f"the collator must give a dict of tensors, not a {type(batch).__name__}")
        if self._mixer.storer:
            self._mixer.storer.check_shapes(batch, self._mixer.buffer._memory.contents.padding)
        return self._mixer.draw(self._batch_size, batch, self.model, self.optimizer, self._largest_pass)

    def _collate(self, rows: list[Any]) -> Any:
        """Collates the rows, without the columns that the Trainer would have removed from them."""
        dataset = self._loader.dataset
        kept = getattr(dataset, "column_names", None) or getattr(
            getattr(dataset, "dataset", None), "column_names", None
        )
        if kept and self.args.remove_unused_columns and isinstance(rows[0], Mapping):
            kept = {*kept, *(self._signature_columns or ())}  # Old rows may have labels where new ones have none.
            rows = [{key: value for key, value in row.items() if key in kept} for row in rows]
        with trl_support.masking_by_form(self, rows[0]):
            return self._loader.collate_fn(rows)

    def _scoring_loss(self, model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
        labels = batch.get("labels")
        if isinstance(labels, Tensor) and (labels == _IGNORED).all():
            return torch.zeros(1, device=self.args.device)  # The mean over no tokens would be NaN.
        # Each process scores other samples, so none may wait for another's figures.
        alone = patch.multiple(self.accelerator, gather=lambda value: value, gather_for_metrics=lambda value: value)
        with alone, trl_support.metrics_unchanged(self), self.compute_loss_context_manager():
            return self.compute_loss(model, dict(batch)).reshape(1)

    # A replay_buffer

    def _start_storing(self, storer: Storer) -> None:
        storer.check_sampled_whole(self._loader)
        examples, memory = storer.examples(), self._mixer.buffer._memory
        check_same_side(self._replay_pad_side, memory.contents.padding)
        side = self._replay_pad_side or getattr(getattr(self.data_collator, "tokenizer", None), "padding_side", None)
        storer.start_padding(Padding(self._fills(examples[0]) | self._replay_pad, side or "right"))
        storer.check_storable(examples)
        if memory.contents.padding and memory.contents.padding.side != side:
            self._largest_pass = 1  # Nobody has said where the model expects padding, and a sample alone needs none.

    def _fills(self, batch: Mapping[str, Tensor]) -> dict[str, float]:
        """The padding values of transformers' own keys, with which a buffer can hold samples of unequal length."""
        if "input_ids" in batch and "attention_mask" not in batch:
            return {}  # The model would read padding as text.
        tokenizer = getattr(self.data_collator, "tokenizer", None)
        owners = self.data_collator, tokenizer, self.processing_class, getattr(self.model, "config", None)
        tokens = (getattr(owner, "pad_token_id", None) for owner in owners)
        token = next((token for token in tokens if token is not None), 0)
        fills = _FILLS | {"input_ids": token, "decoder_input_ids": token}
        return {
            key: fill
            for key, fill in fills.items()
            if key in batch and batch[key].ndim == 2 and not (key == "labels" and batch[key].is_floating_point())
        }

    # Checkpoints

    def save_model(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        # Unlike on_save, this comes before the checkpoint counts as whole and older ones are deleted.
        is_checkpoint = output_dir and Path(output_dir).name == f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        if is_checkpoint and self.is_in_train and not self.args.save_only_model:
            self._follow_loader()
            torch.save(self._mixer.state_dict(), content := io.BytesIO())
            write_atomically(self._replay_file(output_dir), content.getvalue())
        super().save_model(output_dir, *args, **kwargs)

    def _replay_file(self, checkpoint: str | os.PathLike[str]) -> Path:
        return Path(checkpoint) / f"replay_state_{self.args.process_index}.pt"


class ReplayTrainer(ReplayMixin, Trainer):
    """A `Trainer` that replays. It takes `ReplayMixin`'s arguments beside its own."""


def _last_whole_checkpoint(folder: Path) -> str:
    """The Trainer writes its own state last, so a checkpoint in which that can be read is whole."""
    steps = {}
    for path in folder.glob(f"{PREFIX_CHECKPOINT_DIR}-*/{TRAINER_STATE_NAME}"):
        if (step := path.parent.name.removeprefix(f"{PREFIX_CHECKPOINT_DIR}-")).isdecimal():
            steps[int(step)] = path
    for _, path in sorted(steps.items(), reverse=True):
        try:
            json.loads(path.read_bytes())
        except ValueError:
            continue
        return os.fspath(path.parent)
    raise ReplayBenchError(f"cannot resume, since {folder} holds no whole checkpoint")


def _read_state(path: Path) -> Mapping[str, Any]:
    if not path.exists():
        raise ReplayBenchError(
            f"cannot resume, since {path} is missing; to start from this checkpoint's weights, load them instead"
        )
    try:
        state: Mapping[str, Any] = torch.load(path, weights_only=True)
    except (OSError, RuntimeError, EOFError, LookupError, pickle.UnpicklingError) as error:
        raise ReplayBenchError(f"{path} is damaged") from error
    return state
