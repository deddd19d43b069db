"""Loading a model's parts with transformers: quietly, whole, and without running the model's own code."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from textwrap import shorten
from typing import Any, Literal

import torch

from replaybench.data.formats.opening import blaming
from replaybench.data.intake import ModelReference
from replaybench.errors import ReplayBenchError, one_line
from replaybench.pretrained.hub import Pretrained, require, resolve
from replaybench.selection.isolation import kept_random_state

_NO_LIMIT = 1 << 30
# On a GPU, transformers would swap layers for code from the hub. A config.json can name such code too.
_NO_HUB_CODE = {"use_kernels": False, "attn_implementation": None, "experts_implementation": None}


@contextmanager
def quietly(pretrained: Pretrained, doing: str) -> Iterator[None]:
    """transformers' reports stay off the terminal, and its errors become one line."""
    from transformers.utils import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with kept_random_state():
            yield
    except ReplayBenchError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise ReplayBenchError(
                f"{pretrained.name}: needs its own code, which is never run; choose a model that transformers includes"
            ) from None
        raise ReplayBenchError(f"{pretrained.name}: cannot {doing} ({shorten(one_line(error), 300)})") from error
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def _loaded(pretrained: Pretrained, auto_class: str, part: str, **options: Any) -> Any:
    import transformers

    with quietly(pretrained, f"load its {part}"):
        return getattr(transformers, auto_class).from_pretrained(
            pretrained.folder(), trust_remote_code=False, **options
        )


def reference_to(pretrained: Pretrained) -> ModelReference:
    folder = pretrained.users_folder
    return ModelReference(str(folder or pretrained.name), pretrained.revision, is_folder=folder is not None)


def reopened(saved: ModelReference, given: str | os.PathLike[str] | None, holder: object, argument: str) -> Pretrained:
    """The very revision that the saved `holder` refers to. The user may have `given` its place as this argument."""
    if given is None and not saved.is_folder:
        require("transformers")
        pretrained = Pretrained(saved.name, saved.revision)
        pretrained.folder()  # If that revision cannot be had, say so now and not at the first prediction.
        return pretrained
    if given is None and not Path(saved.name).expanduser().is_dir():
        raise ReplayBenchError(
            f"{holder}: its pretrained model's folder {saved.name} is gone; give its place as `{argument}`"
        )
    pretrained = resolve(saved.name if given is None else os.fspath(given))
    if pretrained.revision != saved.revision:
        raise ReplayBenchError(
            f"{holder} was fitted with revision {saved.revision[:12]} of {saved.name}, but {pretrained.name} is "
            f"revision {pretrained.revision[:12]}; give the model that it was fitted with, or fit it again"
        )
    return pretrained


def json_of(pretrained: Pretrained, name: str) -> Any:
    """One of the model's files, or None if it has no such file."""
    if (path := pretrained.file(name)) is None:
        return None
    with blaming(path, "JSON"):
        return json.loads(path.read_bytes())


def is_from_timm(pretrained: Pretrained) -> bool:
    config = json_of(pretrained, "config.json")
    return isinstance(config, dict) and "pretrained_cfg" in config


def takes_images(pretrained: Pretrained) -> bool:
    config = config_of(pretrained)
    return is_from_timm(pretrained) or any(
        hasattr(config, key) for key in ("vision_config", "num_channels", "image_size")
    )


def refuse_other_input(pretrained: Pretrained, kind: Literal["text", "images", "next-token"]) -> None:
    import transformers

    config, name, sees = config_of(pretrained), pretrained.name, takes_images(pretrained)
    if kind == "images" and not sees:
        raise ReplayBenchError(f"{name} does not take images; choose a model such as facebook/dinov2-small")
    if kind == "text" and (sees or not hasattr(config, "vocab_size")):
        raise ReplayBenchError(f"{name} is not a text model; choose one such as sentence-transformers/all-MiniLM-L6-v2")
    if kind == "next-token" and (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder
    ):
        raise not_causal(pretrained)


def not_causal(pretrained: Pretrained) -> ReplayBenchError:
    return ReplayBenchError(
        f"{pretrained.name} is not a left-to-right language model, which target=next-token needs; "
        "choose one such as distilbert/distilgpt2"
    )


def config_of(pretrained: Pretrained) -> Any:
    if is_from_timm(pretrained) and not (find_spec("timm") and find_spec("torchvision")):
        raise ReplayBenchError(
            f"{pretrained.name}: is a timm model, which needs timm and the torchvision that fits your torch; "
            "pip install timm, or choose a model such as facebook/dinov2-small"
        )
    return _loaded(pretrained, "AutoConfig", "config.json")


@lru_cache(maxsize=2)
def tokenizer_of(pretrained: Pretrained) -> Any:
    pretrained.file("tokenizer_config.json")  # Refuses a partial download, which could lower the texts' case.
    tokenizer = _loaded(pretrained, "AutoTokenizer", "tokenizer", truncation_side="right")
    # If the tokenizer's files are missing, transformers silently makes one that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise ReplayBenchError(f"{pretrained.name}: has no tokenizer; add it with the tokenizer's save_pretrained()")
    return tokenizer


def token_limit(pretrained: Pretrained, asked: int | None, default: int | None) -> int:
    most = min(tokenizer_of(pretrained).model_max_length, _positions(pretrained))
    if asked is not None and asked > most:
        raise ReplayBenchError(f"max_tokens={asked} is more than the {most:,} that {pretrained.name} takes")
    return asked or min(default or most, most)


def _positions(pretrained: Pretrained) -> int:
    import transformers

    config = config_of(pretrained).get_text_config()
    if (positions := getattr(config, "max_position_embeddings", None) or 0) <= 0:
        return _NO_LIMIT
    if type(config) not in transformers.MODEL_MAPPING:
        return positions
    with quietly(pretrained, "load its config.json"), torch.device("meta"):
        outline = transformers.AutoModel.from_config(config, trust_remote_code=False, attn_implementation="eager")
    # RoBERTa and its kin count their positions from after the padding token's number.
    table = getattr(getattr(outline, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return positions if padding is None else positions - padding - 1


@lru_cache(maxsize=2)
def image_processor_of(pretrained: Pretrained) -> Any:
    # A timm model states its preprocessing in its config.json.
    if not is_from_timm(pretrained) and not any(pretrained.folder().glob("*processor_config.json")):
        raise ReplayBenchError(
            f"{pretrained.name}: has no preprocessor_config.json; add it with the image processor's save_pretrained()"
        )
    return _loaded(pretrained, "AutoImageProcessor", "image processor")


def whole_model_of(pretrained: Pretrained, auto_class: str) -> tuple[Any, set[str]]:
    """In float32 and evaluation mode, and the names of the weights that its files lack."""
    options = {"dtype": torch.float32, "output_loading_info": True, **_NO_HUB_CODE}
    if is_from_timm(pretrained):
        options["config"] = config = config_of(pretrained)
        # timm saves the size of its head among these, and transformers then fails to leave the head out.
        config.model_args = {name: value for name, value in (config.model_args or {}).items() if name != "num_classes"}
    model, report = _loaded(pretrained, auto_class, "weights", **options)
    return model, set(report["missing_keys"])


def model_of(pretrained: Pretrained, auto_class: str = "AutoModel") -> Any:
    """A pooler or decoder that the files lack is dropped, not made up."""
    model, missing = whole_model_of(pretrained, auto_class)
    if model.config.is_encoder_decoder:
        model, missing = model.get_encoder(), {name for name in missing if not name.startswith("decoder.")}
    if pooler := {name for name in missing if name.startswith("pooler.")}:
        model.pooler = None
    if missing := missing - pooler:
        raise ReplayBenchError(
            f"{pretrained.name}: its files lack {len(missing):,} of the model's weights, such as {min(missing)}; "
            "choose another model, or save this one whole"
        )
    return model
