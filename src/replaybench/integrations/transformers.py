"""Replay in the Hugging Face Trainer: old samples take passes of their own, through its collator and its loss."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from replaybench.errors import ReplayBenchError, check_type
from replaybench.integrations import trl_support
from replaybench.integrations.drift_meters import AnswerMeter, LossMeter, meter_from, rows_to_hold_out
from replaybench.integrations.host import Host, fetched, is_stream
from replaybench.integrations.mixing import Mixer, check_same_side, checked_padding
from replaybench.integrations.old_data import naming_old_rows
from replaybench.integrations.storing import Storer
from replaybench.memory.buffer import ReplayBuffer
from replaybench.memory.padding import Padding, Side
from replaybench.pretrained import successors
from replaybench.pretrained.chats import IGNORED
from replaybench.pretrained.request_files import requests_given
from replaybench.pretrained.self_replay import Writer, checked_requests
from replaybench.randomness import Streams
from replaybench.selection.isolation import isolated, kept_random_state, seed_global_generators
from replaybench.selection.strategies import Select

try:
    from accelerate.utils import send_to_device  # type: ignore[import-untyped]
    from transformers import Trainer, TrainingArguments

    from replaybench.integrations import checkpoints, recording
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}; install it with: pip install 'replaybench[hf]'", name=error.name) from error

__all__ = ["ReplayMixin", "ReplayTrainer"]

KL_WEIGHT = 3  # Beside the replay share. docs/fine-tuning.md says how it was chosen.
_FEWEST_STEPS_BETWEEN_MEASURES = 25
_FILLS = {
    **dict.fromkeys(("labels", "shift_labels"), IGNORED),
    **dict.fromkeys(("attention_mask", "decoder_attention_mask", "token_type_ids", "position_ids"), 0),
}
_Base = Trainer if TYPE_CHECKING else object


class ReplayMixin(_Base):  # type: ignore[misc, valid-type]
    """Trains on old samples in every step. It goes first: `class Mine(ReplayMixin, SFTTrainer)`.

    Without `replay_dataset` or `replay_buffer`, a language model writes samples before training, and is then kept
    close to what it predicted on them.

    Args:
        replay_prompts: General requests for the model to answer, in place of ones that it writes: a list or a file.
        replay_dataset: Old samples: a list, a Dataset or a stream.
        replay_kl: On `replay_dataset`, train toward the starting model's predictions instead of the old tokens.
        replay_buffer: In place of `replay_dataset`. When training ends it is offered the new samples.
        replay_share: The old samples' share of the trained samples, and of the loss.
        replay_select: The strategy that draws from `replay_dataset`; by default, "random".
        replay_pad: For a `replay_buffer`, padding values for keys that tokenizers do not make.
        replay_pad_side: For a `replay_buffer`; by default, that of the collator's tokenizer.
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if Trainer in cls.__mro__[: cls.__mro__.index(ReplayMixin)]:
            raise ReplayBenchError(f"{cls.__name__} would never replay; put ReplayMixin first among its base classes")

    def __init__(
        self,
        *args: Any,
        replay_prompts: Any = None,
        replay_dataset: Any = None,
        replay_kl: bool = False,
        replay_buffer: ReplayBuffer | None = None,
        replay_share: float = 0.25,
        replay_select: Select | None = None,
        replay_pad: Mapping[str, float] | None = None,
        replay_pad_side: Side | None = None,
        **kwargs: Any,
    ) -> None:
        self._mixer = Mixer(replay_dataset, replay_buffer, replay_share, replay_select)
        self._replay_pad, self._replay_pad_side = checked_padding(replay_pad, replay_pad_side)
        check_type("replay_kl", replay_kl, bool, "True or False")
        self._replays_itself = replay_dataset is None and replay_buffer is None
        self._trains_by_kl = self._replays_itself or replay_kl
        if replay_kl and replay_buffer is not None:
            raise ReplayBenchError("replay_kl takes a replay_dataset, not a replay_buffer")
        if replay_prompts is not None and not self._replays_itself:
            raise ReplayBenchError("replay_prompts is for a model that replays itself; give it without other old data")
        self._requests = (
            None if replay_prompts is None else checked_requests(requests_given("replay_prompts", replay_prompts))
        )
        self._loader: Any = None  # Known from the first batch on.
        self._resumed_state: Mapping[str, Any] | None = None
        self._due_passes: list[tuple[Any, Any, float]] = []  # Each one's batch, count of items and scale.
        self._replay_weight = 0.0
        self._replay_losses: list[Tensor] = []  # Of the steps since the last log.
        self._meter: AnswerMeter | LossMeter | None = None  # Made when training starts.
        self._drift: dict[str, float] = {}
        self._measured_at = 0
        settings = next((each for each in (*args, *kwargs.values()) if isinstance(each, TrainingArguments)), None)
        if replay_dataset is not None and trl_support.prepares_data(self, settings):
            self._old_data = trl_support.init_with_old_data(
                self, partial(super().__init__, *args), kwargs, replay_dataset
            )
        else:
            super().__init__(*args, **kwargs)
            self._old_data = replay_dataset
        self._mixer.dataset = self._old_data
        if self._trains_by_kl:
            self._tokenizer_for_replay = recording.tokenizer_of(self)

    def _prepare_dataset(self, *args: Any, **kwargs: Any) -> Any:
        return trl_support.prepared(self, super()._prepare_dataset, *args, **kwargs)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        check_type("resume_from_checkpoint", resume_from_checkpoint, str | os.PathLike | bool | None, "a path or True")
        folder = resume_from_checkpoint
        if folder is True:
            folder = checkpoints.last_whole_checkpoint(Path(self.args.output_dir))
        self._resumed_state = checkpoints.read_state(folder, self.args.process_index) if folder else None
        self._loader = self._meter = None
        output = super().train(folder, *args, **kwargs)
        output.metrics.update(self._final_drift(has_other_weights=self.args.load_best_model_at_end))
        self._resumed_state = None
        if not self.state.is_hyper_param_search:  # Every trial starts from the same buffer.
            self._mixer.store_new_samples()
        if self._meter and self.is_world_process_zero():
            print(self._meter.summary(self._drift))
        return output

    # Before the first step

    def set_initial_training_values(self, args: Any, dataloader: Any, *more: Any, **kwargs: Any) -> Any:
        """The first hook at which the starting weights and the number of steps are both known."""
        values = super().set_initial_training_values(args, dataloader, *more, **kwargs)
        if self._resumed_state:
            self._resume_records(self._resumed_state)
        elif self._meter is None:  # When auto_find_batch_size tries again, the weights may have moved.
            if self._trains_by_kl:
                new_samples = values[-1] * args.gradient_accumulation_steps * args.train_batch_size
                with self.accelerator.autocast(), kept_random_state():
                    seed_global_generators(Streams(args.seed).at("collating"))
                    self._record(dataloader, math.ceil(self._mixer.due(new_samples)))
            self._meter = self._meter or LossMeter(rows_to_hold_out(self._old_data))
        return values

    def _record(self, loader: Any, due: int) -> None:
        if self._replays_itself:
            writer = Writer(self.model, self._tokenizer_for_replay, self._requests)
            self._mixer.dataset = recording.self_written(self.model, writer, due, self.args)
            self._meter = AnswerMeter(writer.held_out())
        else:
            rows = recording.rows_of_this_process(self._old_data, rows_to_hold_out(self._old_data), self.args)
            collate = partial(self._collate_old, loader)
            self._mixer.dataset = recording.of_old_rows(
                self.model, self._tokenizer_for_replay, rows, collate, due, self.args
            )

    def _resume_records(self, state: Mapping[str, Any]) -> None:
        """The starting model is gone, so what it wrote and predicted can come only from the checkpoint."""
        self._meter = meter_from(state.get("meter", {"rows": []}))
        saved = "records" in state, isinstance(self._meter, AnswerMeter)
        if saved != (self._trains_by_kl, self._replays_itself) or (self._mixer.share and state.get("records") == []):
            raise ReplayBenchError("the checkpoint was saved with other replay arguments; resume with the same ones")
        if self._trains_by_kl:
            self._mixer.dataset = state["records"]

    # A step

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, *args: Any, **kwargs: Any) -> Any:
        """Beside a step's new batches, plans its replay passes. Their number is the same in every process."""
        self._follow_loader()
        batches, new_items = super().get_batch_samples(epoch_iterator, num_batches, *args, **kwargs)
        self._due_passes = []
        if picks := [pick for batch in batches for pick in self._draw(batch)]:
            passes = -(-len(picks) // self._largest_pass)
            old = self._mixer.batches_of([picks[start::passes] for start in range(passes)])
            if self._trains_by_kl:
                self._due_passes = [(batch, None, len(batch["input_ids"]) / len(picks)) for batch in old]
            else:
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
        if self._trains_by_kl:
            model.train()
            with self.compute_loss_context_manager():
                loss = successors.mean_divergence(model, batch) * scale
            self.accelerator.backward(KL_WEIGHT * self._replay_weight * loss)
            return loss.detach()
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
            if self.state.global_step - self._measured_at >= max(
                _FEWEST_STEPS_BETWEEN_MEASURES, self.state.max_steps / 10
            ):
                logs |= self._measure_drift()
        elif "train_runtime" in logs and self.is_in_train:
            logs |= self._final_drift()
        super().log(logs, *args, **kwargs)

    # Drift

    def _measure_drift(self) -> dict[str, float]:
        assert self._meter is not None
        self._measured_at = self.state.global_step  # First, since a subclass's compute_loss may log.
        self._drift = self._meter.measure(self.model, self._loss_on_old)
        return self._drift

    def _final_drift(self, has_other_weights: bool = False) -> dict[str, float]:
        self._follow_loader()  # A run that resumes at its end reads no batch.
        is_known = self._drift and self._measured_at == self.state.global_step and not has_other_weights
        return self._drift if is_known else self._measure_drift()

    def _loss_on_old(self, rows: list[int]) -> float:
        """A collator that masks at random gets the same numbers every time, so that the losses compare."""
        total = 0.0
        with self._mixer.separate_randomness("held out"), isolated(self.model), torch.no_grad():
            for start in range(0, len(rows), self._batch_size):
                part = fetched(self._old_data, rows[start : start + self._batch_size])
                batch = send_to_device(self._collate_old(self._loader, part), self.args.device)
                total += self._scoring_loss(self.model, batch).item() * len(part)
        return total / len(rows)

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
            collate=successors.batch_of if self._trains_by_kl else partial(self._collate, loader),
            prepare=lambda batch: send_to_device(batch, self.args.device),
            seed=self.args.seed,
            rank=self.args.process_index,
            processes=self.args.world_size,
            batch_loss=self._scoring_loss,
            forward=_logits,
        )
        held_out = self._meter.rows if isinstance(self._meter, LossMeter) else []
        self._mixer.start(host, [] if self._trains_by_kl else held_out)  # Held-out rows were never recorded.
        self._drift, self._measured_at = {}, self.state.global_step
        if self._resumed_state:
            self._mixer.load_state_dict(self._resumed_state)
        elif held_out:
            self._measure_drift()
        if self._mixer.storer:
            self._start_storing(self._mixer.storer)

    def _draw(self, batch: Any) -> list[Any]:
        if not isinstance(batch, Mapping):
            raise ReplayBenchError(f"the collator must give a dict of tensors, not a {type(batch).__name__}")
        if self._mixer.storer:
            self._mixer.storer.check_shapes(batch, self._mixer.buffer._memory.contents.padding)
        return self._mixer.draw(self._batch_size, batch, self.model, self.optimizer, self._largest_pass)

    def _collate_old(self, loader: Any, rows: list[Any]) -> Any:
        with naming_old_rows():
            return self._collate(loader, rows)

    def _collate(self, loader: Any, rows: list[Any]) -> Any:
        """Collates the rows, without the columns that the Trainer would have removed from them."""
        dataset = loader.dataset
        kept = getattr(dataset, "column_names", None) or getattr(
            getattr(dataset, "dataset", None), "column_names", None
        )
        if kept and self.args.remove_unused_columns and isinstance(rows[0], Mapping):
            kept = {*kept, *(self._signature_columns or ())}  # Old rows may have labels where new ones have none.
            rows = [{key: value for key, value in row.items() if key in kept} for row in rows]
        with trl_support.masking_by_form(self, rows[0]):
            return loader.collate_fn(rows)

    def _scoring_loss(self, model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
        if "successors" in batch:
            return successors.mean_divergence(model, dict(batch)).reshape(1)
        labels = batch.get("labels")
        if isinstance(labels, Tensor) and (labels == IGNORED).all():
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
        is_checkpoint = self.is_in_train and checkpoints.is_checkpoint(output_dir, self.state.global_step)
        if is_checkpoint and not self.args.save_only_model:
            self._follow_loader()
            records = {"records": self._mixer.dataset} if self._trains_by_kl else {}
            state = self._mixer.state_dict() | {"meter": vars(self._meter)} | records
            checkpoints.write_state(output_dir, self.args.process_index, state)
        super().save_model(output_dir, *args, **kwargs)


class ReplayTrainer(ReplayMixin, Trainer):
    """A `Trainer` that replays. It takes `ReplayMixin`'s arguments beside its own."""


def _logits(model: nn.Module, batch: Any) -> Tensor:
    if "successors" in batch:
        raise ReplayBenchError("samples that are replayed by KL have no class; select by loss, or at random")
    return model(**batch)["logits"]
