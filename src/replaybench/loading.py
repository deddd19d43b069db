"""A run's data: read from its source, and then prepared as its pretrained encoder or model needs it."""

from dataclasses import replace
from typing import Any

from replaybench.data import sources
from replaybench.data.dataset import Dataset, ReadOptions
from replaybench.data.originals import Originals
from replaybench.errors import ReplayBenchError
from replaybench.pretrained.backbones import recipe_of
from replaybench.pretrained.corpora import read_corpora
from replaybench.pretrained.encoding import encoded
from replaybench.pretrained.hub import resolve
from replaybench.pretrained.images import FramedImages
from replaybench.pretrained.loading import reference_to
from replaybench.pretrained.networks import PREFIX
from replaybench.pretrained.tokens import tokenized
from replaybench.raven.data import READERS


def load(
    source: object,
    options: ReadOptions,
    *,
    encoder: str | None = None,
    model: str | None = None,
    per_class: int | None = None,
    max_tokens: int | None = None,
    device: str | None = "auto",
) -> Dataset:
    tuned = model.removeprefix(PREFIX) if model and model.startswith(PREFIX) else None
    if encoder is not None and tuned is not None:
        raise ReplayBenchError(f"--encoder freezes a network and --model {model} fine-tunes one; give only one of them")
    if per_class is not None and encoder is None:
        raise ReplayBenchError("per_class does not apply without --encoder; samples_per_task shortens a stream")
    if options.wants_plain_text:
        if tuned is None:
            raise ReplayBenchError(
                f"target={options.target} needs a language model, as in --model hf:distilbert/distilgpt2"
            )
        corpora = read_corpora(source, options, resolve(tuned), max_tokens)
        return _made_from(corpora, corpora)
    if max_tokens is not None and encoder is None and tuned is None:
        raise ReplayBenchError("max_tokens does not apply without --encoder or --model hf:NAME")

    dataset = sources.load(source, options, puzzle_readers=READERS)
    if encoder is None and tuned is None:
        return _made_from(dataset, dataset)
    if dataset.kind not in ("text", "images"):
        asked = "--encoder" if tuned is None else f"model {model}"
        raise ReplayBenchError(f"{asked} takes text or images, but {dataset.name} holds {dataset.kind}")
    if max_tokens is not None and dataset.kind == "images":
        raise ReplayBenchError(f"max_tokens does not apply to {dataset.name}, which holds images")
    pretrained = resolve((encoder or tuned or "").removeprefix(PREFIX))
    frozen = None if encoder is None else reference_to(pretrained)
    if dataset.kind == "text":
        prepared = tokenized(dataset, pretrained, max_tokens, recipe_of(pretrained).max_tokens if frozen else None)
        if frozen:
            prepared = encoded(prepared, pretrained, per_class, device or "auto")
        return _made_from(dataset, prepared, encoder=frozen)
    with Originals(dataset, source, options) as originals:
        framed = FramedImages(originals, pretrained) if originals.full_size else None
        if frozen:
            prepared = encoded(dataset, pretrained, per_class, device or "auto", framed)
        else:
            prepared = framed.stored() if framed else dataset
        size = (originals.full_size.width, originals.full_size.height) if originals.full_size else None
    return _made_from(dataset, prepared, encoder=frozen, original_size=size)


def _made_from(read: Dataset, prepared: Dataset, **steps: Any) -> Dataset:
    """Sources with the same content share their prepared samples in the cache, so each gets its own intake here."""
    return replace(prepared, intake=replace(read.intake, kind=read.kind, shape=read.x.shape[1:], **steps))
