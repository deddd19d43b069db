"""Small data sets, and what transformers itself makes of them."""

from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from replaybench.data.dataset import Dataset, ReadOptions
from replaybench.loading import load
from replaybench.pretrained.networks import FromHub

TEXTS = ["a cab", "my card is lost", "b", "where is the money that i sent", "top up", "hello"]


def texts_as_dataset(texts=TEXTS, **fields):
    rows = np.arange(len(texts))
    fields = {"y": rows % 2, "part": np.where(rows < len(texts) - 2, 0, 2).astype(np.int8)} | fields
    return Dataset("texts", "text", np.array([text.encode() for text in texts]), class_names=("a", "b"), **fields)


def pictures(count, mode="RGB", size=(30, 24)):
    blotches = np.random.default_rng(1).integers(256, size=(count, 5, 5, 3), dtype=np.uint8)
    return [Image.fromarray(blotch).resize(size).convert(mode) for blotch in blotches]


def load_pictures(images, **settings):
    return load((images, np.arange(len(images)) % 2), ReadOptions(), **settings)


@torch.no_grad()
def own_states(name, text):
    """Of one text, so without padding."""
    from transformers import AutoModel, AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    return AutoModel.from_pretrained(name)(**inputs).last_hidden_state[0]


@torch.no_grad()
def own_output(name, images, method="forward"):
    from transformers import AutoImageProcessor, AutoModel

    inputs = AutoImageProcessor.from_pretrained(name)([image.convert("RGB") for image in images], return_tensors="pt")
    return getattr(AutoModel.from_pretrained(name), method)(**inputs)


def builder(model, dataset, adapter, rank):
    return FromHub().travelling_builder(SimpleNamespace(model=model, adapter=adapter, lora_rank=rank), dataset)
