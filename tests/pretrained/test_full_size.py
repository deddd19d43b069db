"""Pretrained models read images at their own size, and texts at their own length."""

import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from data.builders import noise, write, write_image
from PIL import Image
from pretrained.samples import builder, own_output, own_states
from pyarrow import parquet

from replaybench.data.cache import cache_folder
from replaybench.data.dataset import ReadOptions
from replaybench.errors import ReplayBenchError
from replaybench.loading import load
from replaybench.pretrained import backbones, encoding

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
SIZES = [(200, 150), (96, 141), (96, 96), (40, 30), (300, 97), (131, 131)]
# Noise has all of its content in the finest detail.
IMAGES = [Image.fromarray(noise(height, width, 3, seed=width)) for width, height in SIZES]
LABELS = [0, 0, 0, 1, 1, 1]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """One squashes images to 80 pixels. The other scales their short side to 96, and takes 80 from the middle."""
    torch.manual_seed(0)
    model = transformers.ViTModel(transformers.ViTConfig(image_size=80, patch_size=16, **SMALL))
    processors = {
        "squashing": transformers.ViTImageProcessorPil(size=80),
        "cropping": transformers.BitImageProcessorPil(size={"shortest_edge": 96}, crop_size=80),
    }
    folders = {name: tmp_path_factory.mktemp(name) for name in processors}
    for name, folder in folders.items():
        model.save_pretrained(folder)
        processors[name].save_pretrained(folder)
    return {name: str(folder) for name, folder in folders.items()}


def as_folder(root, images=IMAGES):
    for row, image in enumerate(images):
        write_image(root / "pets" / "ab"[LABELS[row]] / f"{row}.png", image)
    return root / "pets"


def as_table(root):
    rows = [f"{'ab'[label]}/{row}.png,{label}" for row, label in enumerate(LABELS)]
    return write(as_folder(root) / "list.csv", "\n".join(["path,label", *rows]))


def as_parquet(root):
    files = [io.BytesIO() for _ in IMAGES]
    for image, file in zip(IMAGES, files, strict=True):
        image.save(file, "PNG")
    parquet.write_table(pa.table({"image": [file.getvalue() for file in files], "label": LABELS}), root / "a.parquet")
    return root / "a.parquet"


SOURCES = {
    "folder": as_folder,
    "archive": lambda root: shutil.make_archive(root / "pets", "zip", as_folder(root)),
    "table": as_table,
    "parquet": as_parquet,
    "python": lambda root: (IMAGES, LABELS),
}


def assert_features_of(images, model, features):
    expected = own_output(model, images).pooler_output.numpy()
    assert np.abs(features - expected).max() < 0.02 * np.abs(expected - expected.mean(0)).max()


@pytest.mark.parametrize("form", SOURCES)
def test_an_encoder_sees_what_its_processor_makes_of_the_originals(models, tmp_path, form):
    source = SOURCES[form](tmp_path)
    for model in models.values():
        dataset = load(source, ReadOptions(), encoder=model)
        assert_features_of(IMAGES, model, dataset.x)
        assert (dataset.part == load(source, ReadOptions()).part).all()
        assert not any("resized" in note for note in dataset.notes)


@pytest.mark.parametrize(("name", "side"), [("squashing", 80), ("cropping", 96)])
def test_a_fine_tuned_model_sees_the_same(models, tmp_path, name, side):
    dataset = load(as_folder(tmp_path), ReadOptions(), model=f"hf:{models[name]}")
    assert dataset.x.shape == (6, 3, side, side)
    network = builder(f"hf:{models[name]}", dataset, "none", 2)[0](dataset.x.shape[1:], 2).eval()
    with torch.no_grad():
        assert_features_of(IMAGES, models[name], network.backbone(torch.tensor(dataset.x) / 127.5 - 1).numpy())


def test_an_encoder_stores_no_large_images_and_carries_on(models, tmp_path, monkeypatch):
    monkeypatch.setenv("REPLAYBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(encoding, "_BATCH", 2)
    sizes, forward, source = [], backbones.ImageFeatures.forward, as_folder(tmp_path)

    def counted(self, images):
        sizes.append(len(images))
        if sizes == [1, 2, 2]:
            raise KeyboardInterrupt
        return forward(self, images)

    monkeypatch.setattr(backbones.ImageFeatures, "forward", counted)
    with pytest.raises(KeyboardInterrupt):
        load(source, ReadOptions(), encoder=models["cropping"])
    assert_features_of(IMAGES, models["cropping"], load(source, ReadOptions(), encoder=models["cropping"]).x)
    assert sizes[3:] == [1, 2, 2]
    assert sum(file.stat().st_size for file in cache_folder().rglob("*.bin")) == 6 * (3 * 64 * 64 + 4 * 16)


def test_per_class_takes_the_originals_of_its_rows(models, tmp_path):
    source, model = as_folder(tmp_path), models["cropping"]
    whole, few = (load(source, ReadOptions(), encoder=model, per_class=count) for count in (None, 1))
    rows = np.abs(few.x[:, None] - whole.x).max(2).argmin(1)
    np.testing.assert_allclose(few.x, whole.x[rows], atol=1e-5)
    assert len(set(rows)) == 4 and (few.y == whole.y[rows]).all() and (few.part == whole.part[rows]).all()


@pytest.mark.parametrize("setting", ["encoder", "model"])
def test_the_checksum_follows_detail_that_small_copies_lack(models, tmp_path, setting):
    def checksums(root, first):
        source = as_folder(root, [Image.fromarray(first), *IMAGES[1:]])
        large = load(source, ReadOptions(), **{setting: f"hf:{models['cropping']}"})
        return load(source, ReadOptions()).checksum, large.checksum

    grey = np.full((96, 192, 3), 100, np.uint8)
    plain, moved = checksums(tmp_path / "a", grey), checksums(tmp_path / "b", grey)
    grey[48, 96] += 1
    marked = checksums(tmp_path / "a", grey)
    assert plain == moved and marked[0] == plain[0] and marked[1] != plain[1]


def test_images_are_not_enlarged_on_disk_and_a_chosen_size_holds(models, tmp_path):
    model = f"hf:{models['cropping']}"
    for size in ((140, 40), (32, 32)):
        images = [image.resize(size) for image in IMAGES]
        dataset = load(as_folder(tmp_path, images), ReadOptions(), model=model)
        assert np.array_equal(dataset.x.transpose(0, 2, 3, 1), np.stack(images))
    assert load(as_folder(tmp_path), ReadOptions(image_size=20), model=model).x.shape[2:] == (20, 20)


def test_a_model_without_a_size_asks_for_one(models, tmp_path):
    folder = shutil.copytree(models["squashing"], tmp_path / "model")
    transformers.ViTImageProcessorPil(do_resize=False).save_pretrained(folder)
    with pytest.raises(ReplayBenchError, match="give one with --image-size"):
        load(as_folder(tmp_path), ReadOptions(), encoder=str(folder))


def test_named_sets_of_large_images(models, tmp_path):
    model = models["cropping"]
    for row, image in enumerate(IMAGES):
        write_image(tmp_path / "mini" / ("n01532829", "n01558993")[LABELS[row]] / f"{row}.png", image)
    assert_features_of(IMAGES, model, load("miniimagenet", ReadOptions(root=str(tmp_path / "mini")), encoder=model).x)
    for part in ("train", "test"):
        for factor in ("illumination", "occlusion", "pixel", "clutter"):
            for name, image in zip(("bowl_01", "cup_01"), IMAGES, strict=False):
                write_image(tmp_path / "loris" / part / factor / "segment1" / name / "0.png", image)
    dataset = load("openloris", ReadOptions(root=str(tmp_path / "loris")), encoder=model)
    assert_features_of(IMAGES[:2] * 8, model, dataset.x)


def load_texts(texts, **settings):
    return load((texts, np.arange(len(texts)) % 2), ReadOptions(), **settings)


def after(shared_words):
    return ["a " * shared_words + letter for letter in "bcdefghi"]


def test_texts_are_read_to_the_models_own_length(bert):
    dataset = load_texts(after(197), model=f"hf:{bert}")
    assert dataset.x.shape == (8, 200) and len(np.unique(dataset.x, axis=0)) == 8
    assert not any("cut" in note for note in dataset.notes)


@pytest.mark.parametrize("setting", ["encoder", "model"])
def test_texts_that_the_model_cannot_tell_apart_are_refused(bert, setting):
    model = {setting: f"hf:{bert}"}
    with pytest.raises(ReplayBenchError, match=r"8 of 8 texts become equal .* --set max_tokens=200"):
        load_texts(after(198), **model)
    assert "8 texts get the same tokens as a different text" in load_texts(after(198), **model, max_tokens=200).notes
    with pytest.raises(ReplayBenchError, match="does not know their letters"):
        load_texts(["да", "нет", "кот", "пёс"], **model)


def test_copies_and_differences_of_case_are_no_loss(bert):
    dataset = load_texts(["a b", "A b", "c ?", "c ?", "d", "e", "f", "g"], model=f"hf:{bert}")
    assert not any("same tokens" in note for note in dataset.notes)


def test_positions_that_a_model_reserves_are_not_used(bert, tmp_path):
    shutil.copytree(bert, tmp_path, dirs_exist_ok=True)
    vocabulary = json.loads((bert / "config.json").read_text())["vocab_size"]
    config = transformers.RobertaConfig(vocab_size=vocabulary, max_position_embeddings=34, **SMALL)
    transformers.RobertaModel(config).save_pretrained(tmp_path)
    dataset = load_texts([f"{letter} " * 50 for letter in "abcd"], encoder=str(tmp_path))
    assert "4 texts are cut to 32 tokens, the model's own length" in dataset.notes


def test_a_long_text_does_not_widen_the_others(bert):
    texts = ["b", "c d", "a " * 190, "e", "f " * 130, "g h i"]
    dataset = load_texts(texts, model=f"hf:{bert}")
    network, shapes = builder(f"hf:{bert}", dataset, "none", 2)[0](dataset.x.shape[1:], 2).eval(), []
    network.backbone.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    features = network.backbone(torch.tensor(dataset.x))
    assert shapes == [(2, 192), (4, 5)]
    torch.testing.assert_close(features, torch.stack([own_states(bert, text).mean(0) for text in texts]))


def test_the_start_of_a_very_long_text_gives_the_tokens_of_the_whole(bert):
    texts = ["abc de " * 5000, " " * 20 + "b" + " " * 9000 + "c " * 30, "d", "e"]
    expected = transformers.AutoTokenizer.from_pretrained(bert)(texts[:2], truncation=True, max_length=20)["input_ids"]
    assert load_texts(texts, model=f"hf:{bert}", max_tokens=20).x[:2].tolist() == expected
