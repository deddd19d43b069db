"""Pretrained networks as modules from one tensor to one tensor."""

import inspect
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from replaybench.data.formats.opening import blaming
from replaybench.errors import ReplayBenchError
from replaybench.pretrained.hub import Pretrained
from replaybench.pretrained.loading import json_of, model_of, not_causal, quietly
from replaybench.pretrained.preprocessing import Preprocessing

_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "lasttoken"}
_SHORT_TOKENS = 128  # Texts up to this length pass together, since more passes would cost more than their padding.
_LONG_TOKENS_IN_A_PASS = 8192


@dataclass(frozen=True)
class SentenceRecipe:
    """How a model's makers get one vector from a text, as sentence-transformers' files state it."""

    pooling: str = "mean"
    normalises: bool = False
    lowers_case: bool = False
    max_tokens: int | None = None
    other_stages: tuple[str, ...] = ()


def recipe_of(pretrained: Pretrained) -> SentenceRecipe:
    with blaming(f"{pretrained.name}/modules.json", "sentence-transformers' list of stages"):
        return _recipe_of(pretrained)


def _recipe_of(pretrained: Pretrained) -> SentenceRecipe:
    stages = {stage["type"].split(".")[-1]: stage["path"] for stage in json_of(pretrained, "modules.json") or ()}
    if "Pooling" not in stages:
        return SentenceRecipe()
    pooling_file = f"{stages['Pooling']}/config.json"
    if (stated := json_of(pretrained, pooling_file)) is None:
        raise ReplayBenchError(f"{pretrained.name}: lacks {pooling_file}, which states its pooling; copy it whole")
    flagged = [key.removeprefix("pooling_mode_") for key, on in stated.items() if "pooling_mode_" in key and on]
    modes = stated.get("pooling_mode") or [_POOLINGS.get(mode, mode) for mode in flagged]
    pooling = modes if isinstance(modes, str) else " and ".join(modes)
    if pooling not in _POOLINGS.values():
        raise ReplayBenchError(f"{pretrained.name}: its pooling ({pooling or 'none'}) is not supported; choose another")
    limits = json_of(pretrained, "sentence_bert_config.json") or {}
    return SentenceRecipe(
        pooling,
        normalises="Normalize" in stages,
        lowers_case=limits.get("do_lower_case", False),
        max_tokens=limits.get("max_seq_length"),
        other_stages=tuple(stage for stage in stages if stage not in ("Transformer", "Pooling", "Normalize")),
    )


class TextFeatures(nn.Module):
    """From tokens (N, L), filled up on the right with -1, to (N, D)."""

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__()
        self.pooling, self.model = recipe_of(pretrained).pooling, model_of(pretrained)
        self.model.config.use_cache = False
        if "add_pooling_layer" in inspect.signature(type(self.model)).parameters:
            self.model.pooler = None  # Its weights would get no gradient.

    def forward(self, tokens: Tensor) -> Tensor:
        lengths = (tokens >= 0).sum(1).tolist()
        if max(lengths) <= _SHORT_TOKENS:
            return self._pooled(tokens[:, : max(lengths)])
        passes = _alike_in_length(lengths)
        features = torch.cat([self._pooled(tokens[rows, : lengths[rows[0]]]) for rows in passes])
        return features[np.argsort(np.concatenate(passes)).tolist()]

    def _pooled(self, tokens: Tensor) -> Tensor:
        tokens, mask = tokens.long(), tokens >= 0
        lengths = mask.sum(1)
        states = self.model(input_ids=tokens.clamp(min=0), attention_mask=mask.long()).last_hidden_state
        if self.pooling == "cls":
            return states[:, 0]
        if self.pooling == "lasttoken":
            return states[torch.arange(len(states), device=states.device), lengths - 1]
        if self.pooling == "max":
            return states.masked_fill(~mask[..., None], -torch.inf).amax(1)
        return (states * mask[..., None]).sum(1) / lengths[:, None]


def _alike_in_length(lengths: list[int]) -> list[list[int]]:
    """The rows of each pass, the longest first. Otherwise one long text would make all of its batch as costly."""
    passes: list[list[int]] = []
    width = 0
    for row in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if not passes or (
            width > _SHORT_TOKENS and (2 * lengths[row] < width or len(passes[-1]) * width >= _LONG_TOKENS_IN_A_PASS)
        ):
            passes.append([])
            width = lengths[row]
        passes[-1].append(row)
    return passes


class ImageFeatures(nn.Module):
    """From images (N, C, H, W), colour in [-1, 1] and grey in [0, 1], to (N, D)."""

    def __init__(self, pretrained: Pretrained, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.preprocessing, self.model = Preprocessing(pretrained, shape), model_of(pretrained)
        self.has_two_towers = hasattr(self.model, "text_model")  # As CLIP has.
        if self.has_two_towers:
            self.model.text_model = self.model.text_projection = None
        if hasattr(self.model.config, "mask_ratio"):
            self.model.config.mask_ratio = 0.0  # A masked autoencoder would see a random quarter of each image.
        self.has_class_token = any(name.endswith("cls_token") for name, _ in self.model.named_parameters())

    def forward(self, images: Tensor) -> Tensor:
        run = self.model.get_image_features if self.has_two_towers else self.model
        output = run(pixel_values=self.preprocessing(images))
        if output.get("pooler_output") is not None:
            return output.pooler_output.flatten(1)
        states = output.last_hidden_state
        return states[:, 0] if self.has_class_token else states.mean(1 if states.ndim == 3 else (2, 3))


class NextTokenLogits(nn.Module):
    """From tokens (N, L) to (N, L, vocabulary)."""

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__()
        self.model = model_of(pretrained, "AutoModelForCausalLM")
        # transformers also loads BERT and its kin this way. They see the token that they are to predict.
        with quietly(pretrained, "predict tokens"), torch.no_grad():
            one, other = self(torch.tensor([[4, 5, 6], [4, 7, 8]]))[:, 0]
        if (one - other).abs().max() > 1e-4 * one.abs().max():
            raise not_causal(pretrained)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = (tokens >= 0).long()
        return self.model(input_ids=tokens.long().clamp(min=0), attention_mask=mask, use_cache=False).logits
