"""Loading a model that writes text, and a tuned form of it: a whole checkpoint or a PEFT adapter."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten
from typing import Any

import torch

from replaybench.errors import ReplayBenchError, one_line
from replaybench.pretrained import chats
from replaybench.pretrained.drift import refuse_other_tokens
from replaybench.pretrained.hub import Pretrained, require, resolve
from replaybench.pretrained.loading import config_of, model_of, quietly, tokenizer_of

# What writing needs besides the files that `resolve` downloads. No pattern matches code.
_FOR_WRITING = ["chat_template.jinja", "generation_config.json"]
_TOKENIZER = ["tokenizer*.json", "vocab.*", "*.model"]
_ADAPTER = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"]


@dataclass(frozen=True)
class LanguageModel:
    source: Pretrained
    model: Any
    tokenizer: Any
    notes: tuple[str, ...] = ()  # What a reader of its results has to know.


def load_language_model(name: str, device: torch.device) -> LanguageModel:
    if _is_adapter(Path(os.path.expanduser(name))):  # noqa: PTH111 (Path.expanduser raises on an unknown user)
        raise ReplayBenchError(f"{name} is an adapter; give a whole model here, such as the one that it was trained on")
    source = resolve(name)
    _prepare(source)
    tokenizer = tokenizer_of(source)
    if not chats.is_chat(tokenizer):
        source.file("chat_template.jinja")  # Offline, a chat model could otherwise pass for a base model.
    return LanguageModel(source, _weights(source, device), tokenizer)


def load_tuned(name: str, base: LanguageModel) -> LanguageModel:
    found = _checkpoint_or_adapter(name)
    if isinstance(found, Pretrained):
        _prepare(found)
        source, folder = found, found.folder()
    else:
        source, folder = Pretrained(name, revision=""), found
    has_tokenizer = any(any(folder.glob(pattern)) for pattern in _TOKENIZER)
    tokenizer, notes = _tuned_tokenizer(source, folder, base.tokenizer) if has_tokenizer else (base.tokenizer, [])
    if isinstance(found, Path):
        model, trained_on = _with_adapter(source, folder, base)
        if trained_on and trained_on != base.source.name:
            notes.append(f"The adapter was put on {base.source.name}. Its files say that it was made for {trained_on}.")
        return LanguageModel(source, model, tokenizer, tuple(notes))
    if not has_tokenizer and _outline(config_of(source)) != _outline(base.model.config):
        raise ReplayBenchError(
            f"{name}: has no tokenizer, and another architecture or vocabulary size than {base.source.name}; "
            "add its tokenizer with save_pretrained()"
        )
    return LanguageModel(source, _weights(source, base.model.device), tokenizer, tuple(notes))


def _outline(config: Any) -> tuple[str, int]:
    return config.get_text_config().model_type, config.get_text_config().vocab_size


def _prepare(source: Pretrained) -> None:
    """Refuses a model that cannot write, and downloads the rest of one that can."""
    import transformers

    config = config_of(source)
    # transformers would also load BERT, or a classifier, as a model that writes.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    is_classifier = any("Classification" in name for name in config.architectures or ())
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    if is_encoder or is_classifier or not is_causal:
        raise ReplayBenchError(
            f"{source.name} cannot generate text from left to right: it is a "
            f"{(config.architectures or [config.model_type])[0]}; "
            "choose a model such as HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    if source.users_folder is None:
        with quietly(source, "download its chat template"):
            _download(source.name, source.revision, _FOR_WRITING)


def _weights(source: Pretrained, device: torch.device) -> Any:
    model = model_of(source, "AutoModelForCausalLM")
    with quietly(source, f"move to {device}"):
        return model.to(device)


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    is_offline = os.environ.get("REPLAYBENCH_OFFLINE", "0") not in ("", "0")
    return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, local_files_only=is_offline))


def _is_adapter(folder: Path) -> bool:
    return os.path.isfile(folder / "adapter_config.json")  # noqa: PTH113 (Path.is_file raises on a name that is too long)


def _checkpoint_or_adapter(name: str) -> Pretrained | Path:
    if _is_adapter(folder := Path(os.path.expanduser(name))):  # noqa: PTH111
        return folder
    try:
        return resolve(name)
    except ReplayBenchError as refusal:
        if os.path.exists(folder):  # noqa: PTH110
            raise
        try:
            folder = _download(name, None, [*_ADAPTER, *_TOKENIZER, *_FOR_WRITING, "merges.txt"])
        except Exception:
            raise refusal from None  # It already says why the hub does not give this name.
        if not _is_adapter(folder):
            raise
        return folder


def _tuned_tokenizer(source: Pretrained, folder: Path, base_tokenizer: Any) -> tuple[Any, list[str]]:
    from transformers import AutoTokenizer

    notes = []
    with quietly(source, "load its tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if chats.is_chat(tokenizer) and not chats.is_chat(base_tokenizer):
            notes.append("Only the tuned model has a chat template, so both were given plain text to continue.")
        if not (chats.is_chat(tokenizer) and chats.is_chat(base_tokenizer)):
            tokenizer.chat_template = base_tokenizer.chat_template
        elif chats.around_request(tokenizer) != chats.around_request(base_tokenizer):
            notes.append("The chat templates differ. Each model read its own, so the drift includes their effect.")
        refuse_other_tokens(base_tokenizer, tokenizer)
    return tokenizer, notes


def _with_adapter(source: Pretrained, folder: Path, base: LanguageModel) -> tuple[Any, str | None]:
    """A second copy of the base with the adapter on it, and the name of the model that the adapter was made for."""
    require("peft")
    import peft

    if not any((folder / name).exists() for name in _ADAPTER[1:]):
        raise ReplayBenchError(f"{source.name}: has an adapter_config.json, but no adapter_model.safetensors")
    with quietly(source, "load its adapter_config.json"):
        config = peft.PeftConfig.from_pretrained(str(folder))
    if config.task_type not in (None, "CAUSAL_LM"):
        raise ReplayBenchError(f"{source.name} cannot generate text: it is an adapter for {config.task_type}")
    if config.is_prompt_learning:
        raise ReplayBenchError(f"{source.name}: is a learned prompt; only adapters of weights, such as LoRA, are read")
    trained_on, config.base_model_name_or_path = config.base_model_name_or_path, None
    model = _weights(base.source, base.model.device)
    with quietly(source, "load the adapter"), warnings.catch_warnings(action="ignore"):
        try:
            model = peft.get_peft_model(model, config)
            report = model.load_adapter(str(folder), "default", torch_device=str(base.model.device))
            # PEFT only warns of these, and would go on with a part of the adapter.
            unmatched = [*report.missing_keys, *report.unexpected_keys]
            fault = f"{len(unmatched):,} weights do not match, such as {min(unmatched)}" if unmatched else None
        except (RuntimeError, ValueError) as error:
            fault = shorten(one_line(error), 200)
    if fault:
        raise ReplayBenchError(
            f"{source.name}: does not fit {base.source.name} ({fault}); "
            "give the model that it was trained on or, if it adds tokens, merge it and give the merged model"
        )
    model.get_base_model().name_or_path = source.name
    return model.eval(), trained_on
