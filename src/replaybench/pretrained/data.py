"""A run's data, as its pretrained encoder or model needs it."""

from replaybench.data import sources
from replaybench.data.dataset import Dataset, ReadOptions
from replaybench.errors import ReplayBenchError
from replaybench.pretrained.corpora import read_corpora
from replaybench.pretrained.encoding import encoded
from replaybench.pretrained.hub import resolve
from replaybench.pretrained.networks import PREFIX
from replaybench.pretrained.tokens import tokenized

_DEFAULT_TOKENS = 128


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
    if options.target == "next-token":
        if tuned is None:
            raise ReplayBenchError("target=next-token needs a language model, as in --model hf:distilbert/distilgpt2")
        return read_corpora(source, options, resolve(tuned), max_tokens)
    if max_tokens is not None and encoder is None and tuned is None:
        raise ReplayBenchError("max_tokens does not apply without --encoder or --model hf:NAME")

    dataset = sources.load(source, options)
    if encoder is None and tuned is None:
        return dataset
    if dataset.kind not in ("text", "images"):
        asked = "--encoder" if tuned is None else f"model {model}"
        raise ReplayBenchError(f"{asked} takes text or images, but {dataset.name} holds {dataset.kind}")
    if max_tokens is not None and dataset.kind == "images":
        raise ReplayBenchError(f"max_tokens does not apply to {dataset.name}, which holds images")
    if encoder is not None:
        return encoded(dataset, resolve(encoder.removeprefix(PREFIX)), per_class, max_tokens, device or "auto")
    if tuned is not None and dataset.kind == "text":
        return tokenized(dataset, resolve(tuned), max_tokens, _DEFAULT_TOKENS)
    return dataset
