"""A `ReplayTrainer` for a language model and a user's files. `recommend` races this call, and then prints it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from replaybench.deploy.sequences import Row, Rows, collated, rows_of
from replaybench.errors import ReplayBenchError, check_type
from replaybench.pretrained.corpora import paths_in, task_names
from replaybench.pretrained.hub import require
from replaybench.pretrained.language_models import LanguageModel, load_language_model
from replaybench.pretrained.networks import PREFIX, FromHub
from replaybench.randomness import Streams
from replaybench.running.user_parts import from_reference, is_reference
from replaybench.selection.strategies import parse, split_suffixes
from replaybench.settings.limits import refuse_absurd
from replaybench.spec import Spec, checked
from replaybench.training.devices import device_of

if TYPE_CHECKING:
    from replaybench.integrations.transformers import ReplayTrainer

_TAKEN = (
    *("target", "pretrained_tasks", "text_column", "encoding", "max_tokens", "samples_per_task", "test_per_task"),
    *("adapter", "lora_rank", "optimizer", "lr", "weight_decay", "batch", "epochs", "replay_share"),
    *("seed", "device", "precision"),
)
_DEFAULTS: dict[str, Any] = {"batch": 8, "replay_share": 0.25, "test_per_task": 1024}


def trainer_for(
    model: str,
    data: Any,
    *,
    out: str | os.PathLike[str] = "tuned-model",
    select: Any = None,
    replay_prompts: Any = None,
    arguments: Mapping[str, Any] | None = None,
    **settings: Any,
) -> "ReplayTrainer":
    """A trainer that tunes the model on the last file and replays the others. With one file, the model replays itself.

    Its `evaluate()` gives the loss on held-out rows: `eval_new_loss`, and `eval_old_NAME_loss` for each old file.

    Args:
        model: `hf:NAME`, with a name on the Hugging Face Hub or a folder.
        data: Files or folders of text or chats, in a list or with commas between them.
        out: The folder that `save_model()` writes to.
        select: The strategy that draws from the old files.
        replay_prompts: With one file, general requests for the model to answer, in place of ones that it writes.
        arguments: More keywords for `TrainingArguments`. They win over the settings.
        **settings: Those of `replaybench.run` that docs/recommend.md lists, such as `replay_share`, `lr` and `adapter`.
    """
    check_type("out", out, str | os.PathLike, "a folder's path")
    check_type("arguments", arguments, Mapping | None, "a dict")
    tuning = prepared(model, data, select, replay_prompts, **settings)
    import transformers

    from replaybench.integrations.transformers import ReplayTrainer

    spec, (*old, new) = tuning.spec, tuning.rows
    transformers.set_seed(spec.seed % 2**32)  # An adapter's weights are random.
    held_out = {"new": new} | {f"old_{name}": rows for name, rows in zip(tuning.names, old, strict=False)}
    return ReplayTrainer(
        model=_with_lora(tuning.base, spec.lora_rank) if spec.adapter == "lora" else tuning.base.model,
        args=transformers.TrainingArguments(**_arguments(spec, out) | dict(arguments or {})),
        processing_class=tuning.base.tokenizer,
        data_collator=collated,
        train_dataset=_some(new.train, spec.samples_per_task, spec.seed),
        eval_dataset={name: _some(rows.validation, spec.test_per_task, 0) for name, rows in held_out.items()},
        replay_dataset=[row for rows in old for row in _some(rows.train, spec.samples_per_task, spec.seed)] or None,
        replay_prompts=replay_prompts,
        replay_share=float(spec.replay_share),
        replay_select=tuning.select,
    )


@dataclass(frozen=True)
class Tuning:
    spec: Spec
    base: LanguageModel
    names: tuple[str, ...]
    rows: tuple[Rows, ...]
    select: Any


def prepared(model: Any, data: Any, select: Any = None, replay_prompts: Any = None, **settings: Any) -> Tuning:
    """The checked settings, the model and the rows."""
    if not isinstance(model, str) or not model.startswith(PREFIX):
        raise ReplayBenchError("target=next-token needs a language model, as in --model hf:distilbert/distilgpt2")
    paths = paths_in(data)
    spec = _spec(settings, paths)
    if select is not None and len(paths) == 1:
        raise ReplayBenchError("select chooses among old data; give that before the new, as in --data old.txt,new.txt")
    if replay_prompts is not None and len(paths) > 1:
        raise ReplayBenchError("replay_prompts is for a model that replays itself; give it with only the new file")
    strategy = None if select is None else loaded_strategy(select)
    require("accelerate")
    base = load_language_model(model.removeprefix(PREFIX), torch.device("cpu"))  # The Trainer moves it.
    rows = rows_of(paths, base.source, spec.max_tokens, spec.text_column or (), spec.encoding)
    return Tuning(spec, base, task_names(paths), rows, strategy)


def loaded_strategy(select: Any) -> Any:
    """The Trainer takes a user's score as a function, and not by the name of its file."""
    if isinstance(select, str) and is_reference(select):
        reference, suffixes = split_suffixes(select)
        select = (from_reference(reference).load(), *suffixes)
    parse(select)
    return select


def _spec(settings: dict[str, Any], paths: list[Path]) -> Spec:
    refuse_absurd(given := checked(settings))
    if other := next((name for name in given if name not in _TAKEN), None):
        raise ReplayBenchError(f"the setting {other} has no effect in the Hugging Face Trainer")
    if "lora_rank" in given and given.get("adapter") != "lora":
        raise ReplayBenchError("the setting lora_rank has no effect without adapter=lora")
    if given.get("target", "next-token") != "next-token":
        raise ReplayBenchError(f"a language model has target=next-token, not {given['target']}")
    if given.get("pretrained_tasks", len(paths) - 1) != len(paths) - 1:
        raise ReplayBenchError("the model is tuned on the last file alone, so leave out pretrained_tasks")
    if given.get("optimizer") == "muon":
        raise ReplayBenchError("optimizer=muon is for convolutions; a language model takes adamw, adam or sgd")
    if given.get("replay_share") == "off":
        raise ReplayBenchError("replay_share should be a share here; 0 replays nothing")
    if device_of(given.get("device", "auto")).type == "cuda" and ":" in given.get("device", ""):
        raise ReplayBenchError("the Hugging Face Trainer chooses its own GPU; name one in CUDA_VISIBLE_DEVICES instead")
    return Spec(**_DEFAULTS | FromHub().defaults(given) | given)


def _arguments(spec: Spec, out: str | os.PathLike[str]) -> dict[str, Any]:
    return {
        "output_dir": os.fspath(out),
        "learning_rate": spec.lr,
        "weight_decay": spec.weight_decay,
        "num_train_epochs": spec.epochs,
        "per_device_train_batch_size": spec.batch,
        "per_device_eval_batch_size": spec.batch,
        "seed": spec.seed % 2**32,
        "use_cpu": device_of(spec.device).type == "cpu",
        "bf16": spec.precision == "bf16",
        "label_names": ["labels"],
        "prediction_loss_only": True,
        "save_strategy": "no",
    } | ({"optim": "sgd"} if spec.optimizer == "sgd" else {})


def _with_lora(base: LanguageModel, rank: int) -> Any:
    require("peft")
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    if base.source.users_folder is None:  # The saved adapter should name its model, and not a folder of the cache.
        base.model.name_or_path = base.source.name
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in base.model.modules()),  # As in GPT-2.
    )
    return get_peft_model(base.model, config)


def _some(rows: list[Row], most: int | str, seed: int) -> list[Row]:
    if isinstance(most, str) or most >= len(rows):
        return rows
    return [rows[row] for row in sorted(Streams(seed).at("subset").permutation(len(rows))[:most])]
