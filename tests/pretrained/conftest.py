"""Tiny models with random weights, each saved in a folder."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
LETTERS = "abcdefghijklmnopqrstuvwxyz"


def saved(factory, name, model, *others):
    folder = factory.mktemp(name)
    for part in (model, *others):
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """Each letter is a token. It is saved with a head that predicts masked tokens, and without a pooler."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *(f"##{letter}" for letter in LETTERS)]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=200, **SMALL)
    return saved(tmp_path_factory, "bert", transformers.BertForMaskedLM(config), tokenizer)


@pytest.fixture(scope="session")
def gpt(tmp_path_factory):
    """Each byte is a token, and 256 ends a document."""
    from tokenizers.pre_tokenizers import ByteLevel

    words = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = transformers.GPT2Tokenizer(vocab={word: index for index, word in enumerate(words)}, merges=[])
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=257, n_positions=64, n_embd=16, n_layer=1, n_head=2)
    return saved(tmp_path_factory, "gpt", transformers.GPT2LMHeadModel(config), tokenizer)


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    torch.manual_seed(0)
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=16, patch_size=8, **SMALL))
    return saved(tmp_path_factory, "vit", model, transformers.ViTImageProcessorPil(size=16))


@pytest.fixture(scope="session")
def resnet(tmp_path_factory):
    torch.manual_seed(0)
    model = transformers.ResNetModel(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1]))
    return saved(tmp_path_factory, "resnet", model, transformers.ConvNextImageProcessorPil(size=28))


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    torch.manual_seed(0)
    text, vision = {"vocab_size": 8, **SMALL}, {"image_size": 16, "patch_size": 8, **SMALL}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=8))
    return saved(tmp_path_factory, "clip", model, transformers.CLIPImageProcessorPil(size=20, crop_size=16))


@pytest.fixture
def online(monkeypatch):
    """Gives a function that downloads a model, or skips the test."""
    from huggingface_hub import model_info

    monkeypatch.delenv("REPLAYBENCH_OFFLINE")

    def commit_of(name):
        try:
            return model_info(name, timeout=10).sha
        except Exception:
            pytest.skip("the Hugging Face Hub cannot be reached")

    return commit_of
