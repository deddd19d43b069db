"""Replay in the Hugging Face Trainer. It overrides public methods only."""

import inspect
import io
import os
import pickle
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from replaybench.errors import ReplayBenchError, check_type
from replaybench.files import write_atomically
from replaybench.integrations.head_losses import IGNORED, Formula, formula_of, last_rows_losses
from replaybench.integrations.mixing import Host, Mixer, checked_padding, count, is_stream
from replaybench.memory.buffer import ReplayBuffer
from replaybench.memory.padding import Side
from replaybench.selection.isolation import isolated
from replaybench.selection.strategies import Select

try:
    from transformers import Trainer
    from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}; install it with: pip install 'replaybench[hf]'", name=error.name) from error

__all__ = ["ReplayMixin", "ReplayTrainer"]

_FILLS = {
    **dict.fromkeys(("labels", "shift_labels"), IGNORED),
    **dict.fromkeys(("attention_mask", "decoder_attention_mask", "token_type_ids", "position_ids"), 0),
}
_Base = Trainer if TYPE_CHECKING else object


class ReplayMixin(_Base):  # type: ignore[misc, valid-type]
    """Adds replayed samples to every training batch. It goes first: `class Mine(ReplayMixin, SFTTrainer)`.

    Args:
        replay_dataset: Old samples, in the form of `train_dataset`.
        replay_buffer: In place of `replay_dataset`. When training ends it is offered the new samples.
        replay_share: The share of trained samples that are replayed ones.
        replay_select: The strategy that draws from `replay_dataset`; by default, "random".
        replay_pad: Padding values for keys that tokenizers do not make.
        replay_pad_side: By default, the side on which the collator is seen to pad.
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
        self._replayed: deque[dict[str, Tensor] | None] = deque()
        self._loss_sums: Tensor | float = 0.0
        self._formulas: list[Formula | None] = []  # Holds the model's formula, or None, once that is known.
        self._loader: Any = None  # Known from the first batch on.
        is_trl = any(kind.__module__.startswith("trl.") for kind in type(self).__mro__)
        if not (is_trl and hasattr(replay_dataset, "column_names")):
            super().__init__(*args, **kwargs)
            return
        # TRL tokenises and truncates every evaluation set, so the replay data is passed as one and then taken back.
        users_sets = kwargs.pop("eval_dataset", None)
        named = {} if users_sets is None else users_sets if isinstance(users_sets, dict) else {"eval": users_sets}
        super().__init__(*args, eval_dataset={**named, "replaybench": replay_dataset}, **kwargs)
        prepared: Any = self.eval_dataset  # type: ignore[has-type]
        self._mixer.dataset = prepared.pop("replaybench")
        self.eval_dataset = prepared if isinstance(users_sets, dict) else prepared.get("eval")

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        check_type("resume_from_checkpoint", resume_from_checkpoint, str | os.PathLike | bool | None, "a path or True")
        run = self.args
        self._loss_sums, self._formulas, self._loader = 0.0, [], None
        self._mixer.start(
            Host(
                self.train_dataset,
                self._collate,
                self._on_device,
                run.seed,
                run.process_index,
                run.world_size,
                self._item_losses,
                lambda model, batch: model(**batch)["logits"],
            )
        )
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(run.output_dir) if Path(run.output_dir).is_dir() else None
        if folder:
            self._load_replay(self._replay_file(folder))
        output = super().train(resume_from_checkpoint, *args, **kwargs)
        if self._loader is None:  # A run that resumes at its end reads no batch.
            self._take_loader()
        if not self.state.is_hyper_param_search:  # Every trial starts from the same buffer.
            self._mixer.store_new_samples()
        return output

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        # The loss is divided by the tokens that the parent counts here, so they must include the replayed ones.
        self._replayed.clear()
        return super().get_batch_samples(map(self._mixed, epoch_iterator), *args, **kwargs)

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        old = self._replayed.popleft() if self._replayed else None
        if old is None:
            return super().training_step(model, inputs, *args, **kwargs)
        formula = self._formula(old)
        found: list[tuple[Tensor, Tensor] | None] = []

        @torch.no_grad()
        def read_losses(module: nn.Module, arguments: Any, outputs: Any) -> None:
            if formula and not found:
                found.append(last_rows_losses(outputs, old["labels"], formula))

        with model.register_forward_hook(read_losses):
            loss = super().training_step(model, inputs, *args, **kwargs)
        if not (found and found[0]):  # The optimiser has not stepped yet, so a second pass sees the same weights.
            with isolated(self.model), torch.no_grad():
                found = [self._summed_losses(self.model, old)]
        self._loss_sums = self._loss_sums + torch.stack([part.sum().float() for part in found[0] or ()])
        return loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            sums = torch.zeros(2, device=self.args.device) + self._loss_sums
            total, terms = self.accelerator.reduce(sums, "sum").tolist()
            logs["replay_share"], self._loss_sums = self._mixer.replayed_share, 0.0
            if terms:
                logs["replay_loss"] = total / terms
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        # Unlike on_save, this comes before the checkpoint counts as whole and older ones are deleted.
        is_checkpoint = output_dir and Path(output_dir).name == f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        if is_checkpoint and self.is_in_train and not self.args.save_only_model:
            torch.save(self._mixer.state_dict(), content := io.BytesIO())
            write_atomically(self._replay_file(output_dir), content.getvalue())
        super().save_model(output_dir, *args, **kwargs)

    def _replay_file(self, checkpoint: str | os.PathLike[str]) -> Path:
        return Path(checkpoint) / f"replay_state_{self.args.process_index}.pt"

    def _load_replay(self, path: Path) -> None:
        if not path.exists():
            raise ReplayBenchError(
                f"cannot resume, since {path} is missing; to start from this checkpoint's weights, load them instead"
            )
        try:
            state = torch.load(path, weights_only=True)
        except (OSError, RuntimeError, EOFError, LookupError, pickle.UnpicklingError) as error:
            raise ReplayBenchError(f"{path} is damaged") from error
        self._mixer.load_state_dict(state)

    # Batches

    def _mixed(self, batch: Any) -> Any:
        if not isinstance(batch, Mapping):
            raise ReplayBenchError(f"the collator must give a dict of tensors, not a {type(batch).__name__}")
        if "cu_seq_lens_q" in batch or ("position_ids" in batch and "attention_mask" not in batch):
            raise ReplayBenchError("samples cannot be counted in a flattened batch; turn packing and padding_free off")
        n = count(batch)
        if self._loader is None:
            self._take_loader()
            tokenizer = getattr(self.data_collator, "tokenizer", None)
            usual = getattr(tokenizer, "padding_side", None)
            self._mixer.start_padding(self._fills(batch), self._replay_pad_side, batch, usual)
            self._mixer.check_storable()
        drawn = self._mixer.draw(batch, self.model, self.optimizer)
        mixed = self._mixer.joined(batch, drawn)
        self._replayed.append({key: part[n:] for key, part in mixed.items()} if drawn else None)
        return mixed

    def _take_loader(self) -> None:
        """Uses the loader that is really trained on, since a subclass may not build it from `train_dataset`."""
        self._loader = self.callback_handler.train_dataloader
        self._mixer.check_sampled_whole(self._loader)
        if not is_stream(self._loader.dataset):  # A stream in a loader may be this process's part only.
            self._mixer.host = replace(self._mixer.host, new_dataset=self._loader.dataset)

    def _collate(self, rows: list[Any]) -> Any:
        """Collates the rows, keeping only the columns that the Trainer has kept in the new samples."""
        dataset = self._loader.dataset
        kept = getattr(dataset, "column_names", None) or getattr(
            getattr(dataset, "dataset", None), "column_names", None
        )
        if kept and self.args.remove_unused_columns and isinstance(rows[0], Mapping):
            rows = [{key: value for key, value in row.items() if key in kept} for row in rows]
        return self._loader.collate_fn(rows)

    def _on_device(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {key: part.to(self.args.device) for key, part in batch.items()}

    def _fills(self, batch: Mapping[str, Tensor]) -> dict[str, float]:
        tokenizer = getattr(self.data_collator, "tokenizer", None)
        owners = self.data_collator, tokenizer, self.processing_class, getattr(self.model, "config", None)
        tokens = (getattr(owner, "pad_token_id", None) for owner in owners)
        token = next((token for token in tokens if token is not None), 0)
        # Without a mask, the model would read padding as text.
        fills = _FILLS | {"decoder_input_ids": token} | ({"input_ids": token} if "attention_mask" in batch else {})
        fills = {key: fill for key, fill in fills.items() if key in batch and batch[key].ndim == 2}
        if "labels" in fills and batch["labels"].is_floating_point():
            del fills["labels"]
        return fills | self._replay_pad

    # Losses

    def _formula(self, batch: Mapping[str, Tensor]) -> Formula | None:
        if not self._formulas:
            labels, formula = batch.get("labels"), None
            if labels is not None and not (labels != IGNORED).any():
                return None  # No loss to go by yet.
            if labels is not None and "shift_labels" not in batch and self._takes(batch):
                with isolated(self.model), torch.no_grad(), self.compute_loss_context_manager():
                    few = {key: part[: self.args.per_device_train_batch_size] for key, part in batch.items()}
                    formula = formula_of(self.model(**few), few["labels"])
            self._formulas = [formula]
        return self._formulas[0]

    def _takes(self, batch: Mapping[str, Tensor]) -> bool:
        try:
            inspect.signature(self.model.forward).bind(**batch)
        except TypeError:
            return False
        return True

    def _item_losses(self, model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
        sums, terms = self._summed_losses(model, batch)
        return sums / terms.clamp(min=1)

    def _summed_losses(self, model: nn.Module, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """In passes no larger than training's. A loss that no formula gives takes a pass for each sample."""
        formula, parts = self._formula(batch), []
        size = self.args.per_device_train_batch_size if formula else 1
        for start in range(0, count(batch), size):
            part = {key: tensor[start : start + size] for key, tensor in batch.items()}
            with self.compute_loss_context_manager():
                if formula:
                    parts.append(formula(model(**part)["logits"].float(), part["labels"]))
                elif "labels" in part and (part["labels"] == IGNORED).all():
                    parts.append((torch.zeros(1, device=self.args.device),) * 2)
                else:
                    loss = self.compute_loss(model, part).reshape(1)
                    parts.append((loss, torch.ones_like(loss)))
        sums, terms = zip(*parts, strict=True)
        return torch.cat(sums), torch.cat(terms)


class ReplayTrainer(ReplayMixin, Trainer):
    """A `Trainer` that replays. It takes `ReplayMixin`'s arguments beside its own."""
