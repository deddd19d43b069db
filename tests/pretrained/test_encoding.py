import json
import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from pretrained.samples import TEXTS, load_pictures, own_output, own_states, pictures, texts_as_dataset

from replaybench.data import sources
from replaybench.data.cache import cache_folder, open_entry
from replaybench.data.dataset import ReadOptions
from replaybench.errors import ReplayBenchError
from replaybench.loading import load
from replaybench.pretrained import backbones, encoding, hub

COMMIT = "a1" * 20


@pytest.fixture
def load_texts(monkeypatch):
    def loaded(dataset=None, **settings):
        monkeypatch.setattr(sources, "load", lambda source, options, puzzle_readers: source)
        return load(dataset or texts_as_dataset(), ReadOptions(), **settings)

    return loaded


def with_stages(bert, folder, pooling, *stages):
    shutil.copytree(bert, folder)
    kinds = ["Transformer", "Pooling", *stages]
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": f"{i}_{kind}"} for i, kind in enumerate(kinds)]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return str(folder)


@pytest.mark.parametrize(
    ("pooling", "stages", "pool"),
    [
        (None, (), lambda states: states.mean(0)),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, (), lambda states: states[0]),
        ({"pooling_mode_max_tokens": True}, (), lambda states: states.amax(0)),
        ({"pooling_mode": "lasttoken"}, ("Normalize",), lambda states: states[-1] / states[-1].norm()),
    ],
)
def test_texts_are_pooled_as_the_model_says(bert, tmp_path, load_texts, capfd, pooling, stages, pool):
    name = with_stages(bert, tmp_path / "model", pooling, *stages) if pooling else str(bert)
    dataset = load_texts(encoder=name)
    assert capfd.readouterr() == ("", "")
    assert (dataset.kind, dataset.x.dtype) == ("features", np.float32)
    for row in (0, 2, 3):
        np.testing.assert_allclose(dataset.x[row], pool(own_states(bert, TEXTS[row])), atol=1e-5)
    assert open_entry(dataset.folder).checksum == dataset.checksum


@pytest.mark.parametrize(
    ("model", "mode", "method", "pool"),
    [
        ("vit", "RGB", "forward", lambda output: output.last_hidden_state[:, 0]),
        ("vit", "L", "forward", lambda output: output.last_hidden_state[:, 0]),
        ("resnet", "RGB", "forward", lambda output: output.pooler_output.flatten(1)),
        ("clip", "RGB", "get_image_features", lambda output: output.pooler_output),
    ],
)
def test_images_give_the_features_of_transformers_own_pass(request, model, mode, method, pool):
    folder, images = request.getfixturevalue(model), pictures(4, mode)
    expected = pool(own_output(folder, images, method)).numpy()
    error = np.abs(load_pictures(images, encoder=str(folder)).x - expected).max()
    assert error < 0.03 * np.abs(expected - expected.mean(0)).max()


@torch.no_grad()
def test_an_encoder_decoder_gives_its_encoders_mean(gpt, tmp_path, load_texts):
    from transformers import AutoTokenizer, T5Config, T5Model

    model = T5Model(T5Config(vocab_size=257, d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=2)).eval()
    for part in (model, tokenizer := AutoTokenizer.from_pretrained(gpt)):
        part.save_pretrained(tmp_path)
    expected = model.encoder(**tokenizer(TEXTS[0], return_tensors="pt")).last_hidden_state[0].mean(0)
    np.testing.assert_allclose(load_texts(encoder=str(tmp_path)).x[0], expected, atol=1e-5)


def test_per_class_keeps_the_same_rows_of_every_column(bert, load_texts):
    rows = np.arange(48)
    columns = {"part": (rows // 24 * 2).astype(np.int8), "task": rows // 2 % 2, "level": rows, "notes": ("read",)}
    columns["groups"] = rows // 3
    targets = rows[:, None].astype(np.float32)
    texts = ["ab"[row % 2] * (row + 1) for row in rows]
    source = texts_as_dataset(texts, task_names=("p", "q"), target="regression", targets=targets, **columns)
    whole, two, three = (load_texts(source, encoder=str(bert), per_class=count) for count in (None, 2, 3))
    kept = two.level
    assert np.bincount(two.part * 2 + two.y * 2 + two.task).tolist() == [2] * 8
    assert set(kept) < set(three.level)
    assert (two.targets[:, 0] == kept).all() and (two.y == source.y[kept]).all()
    assert (two.groups == kept // 3).all() and (whole.groups == source.groups).all()
    np.testing.assert_allclose(two.x, whole.x[kept], atol=1e-5)
    assert two.notes == ("read", "per_class keeps 16 of 48 samples")
    assert len({whole.checksum, two.checksum, three.checksum}) == 3


def test_checksum_follows_the_revision_and_not_the_place_or_rounding(bert, tmp_path, load_texts, monkeypatch):
    first = load_texts(encoder=str(bert))
    copy = shutil.copytree(bert, tmp_path / "copy")
    monkeypatch.setenv("REPLAYBENCH_CACHE", str(tmp_path / "cache"))
    forward = backbones.TextFeatures.forward
    monkeypatch.setattr(backbones.TextFeatures, "forward", lambda self, x: forward(self, x) + 1e-6)
    elsewhere = load_texts(encoder=str(copy))
    assert elsewhere.checksum == first.checksum and (elsewhere.x != first.x).any()
    assert load_texts(encoder=str(copy), max_tokens=5).checksum != first.checksum
    with (copy / "config.json").open("a") as file:
        file.write("\n")
    assert load_texts(encoder=str(copy)).checksum != first.checksum


def test_an_interrupted_encoding_carries_on(bert, tmp_path, load_texts, monkeypatch):
    monkeypatch.setattr(encoding, "_BATCH", 4)
    source = texts_as_dataset([f"{letter} " * (index % 5 + 1) for index, letter in enumerate("abcdefghijklmn")])
    whole, sizes, forward = load_texts(source, encoder=str(bert)), [], backbones.TextFeatures.forward

    def counted(self, tokens):
        sizes.append(len(tokens))
        if sizes == [1, 4, 4, 4]:
            raise KeyboardInterrupt
        return forward(self, tokens)

    monkeypatch.setattr(backbones.TextFeatures, "forward", counted)
    monkeypatch.setenv("REPLAYBENCH_CACHE", str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        load_texts(source, encoder=str(bert))
    (unfinished,) = (cache_folder() / "encoding").iterdir()
    with unfinished.open("ab") as file:
        file.write(b"\xff" * 70)  # What a kill leaves of a batch.
    assert (load_texts(source, encoder=str(bert)).x == whole.x).all()
    load_texts(source, encoder=str(bert))
    assert sizes[4:] == [1, 4, 2] and not unfinished.exists()


def test_texts_become_the_models_tokens(bert, gpt, load_texts):
    dataset = load_texts(texts_as_dataset(["a b", "c" * 9, "", "d"]), model=f"hf:{bert}", max_tokens=5)
    assert (dataset.kind, dataset.x.dtype) == ("tokens", np.int32)
    assert dataset.x.tolist() == [[2, 5, 6, 3, -1], [2, 7, 33, 33, 3], [2, 3, -1, -1, -1], [2, 8, 3, -1, -1]]
    assert dataset.notes == ("1 texts are cut to 5 tokens, as max_tokens says",)
    long = texts_as_dataset(["a " * 300, "", "b", "c"])
    assert load_texts(long, model=f"hf:{bert}").x.shape == (4, 200)
    assert (load_texts(long, model=f"hf:{gpt}").x >= 0).sum(1).tolist() == [64, 1, 1, 1]
    assert load_texts(long, model="mlp").x is long.x


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ("texts", {"per_class": 3}, "per_class does not apply without --encoder"),
        ("texts", {"max_tokens": 3}, "max_tokens does not apply without"),
        ("texts", {"encoder": "{bert}", "model": "hf:{bert}"}, "give only one"),
        ("texts", {"encoder": "{vit}"}, "is not a text model"),
        ("texts", {"encoder": "{bert}", "max_tokens": 201}, "more than the 200"),
        ("texts", {"encoder": "{bert}", "max_tokens": 2}, "leaves no room"),
        ("texts", {"encoder": "{bert}/config.json"}, "not a folder with a config.json"),
        ("texts", {"encoder": "./no/such/folder"}, "no such folder"),
        ("texts", {"encoder": "nobody/nothing"}, "REPLAYBENCH_OFFLINE is set"),
        ("texts", {"model": "hf:"}, "has no name"),
        ("images", {"encoder": "{bert}"}, "does not take images"),
        ("images", {"encoder": "{vit}", "max_tokens": 9}, "which holds images"),
        ("images", {"encoder": "{vit}", "device": "cuda:99"}, "cannot run on device cuda:99"),
        ("features", {"encoder": "{vit}"}, "takes text or images"),
    ],
)
def test_what_does_not_apply_is_refused(bert, vit, load_texts, data, settings, message):
    settings = {
        key: value.format(bert=bert, vit=vit) if isinstance(value, str) else value for key, value in settings.items()
    }
    samples = pictures(6) if data == "images" else np.eye(6)
    with pytest.raises(ReplayBenchError, match=message) as raised:
        load_texts(**settings) if data == "texts" else load_pictures(samples, **settings)
    assert "\n" not in str(raised.value)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit(folder / "config.json", num_hidden_layers=2), "lack 16 of the model's weights"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "has no tokenizer"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "cannot load its weights"),
        (lambda folder: (folder / "modules.json").write_text("[1]"), "modules.json"),
        (lambda folder: with_stages(folder, folder / "m", {"pooling_mode": "mean"}, "Dense"), "Dense stage"),
        (lambda folder: with_stages(folder, folder / "m", {"pooling_mode": ["mean", "max"]}), r"\(mean and max\)"),
    ],
)
def test_a_model_that_would_give_wrong_features_is_refused(bert, tmp_path, load_texts, damage, message):
    damage(folder := shutil.copytree(bert, tmp_path / "model"))
    with pytest.raises(ReplayBenchError, match=message):
        load_texts(encoder=str(folder / "m" if (folder / "m").exists() else folder))


def test_other_preprocessing_is_refused(vit, tmp_path):
    folder = shutil.copytree(vit, tmp_path / "model")
    edit(folder / "preprocessor_config.json", image_processor_type="MobileViTImageProcessor", do_center_crop=False)
    with pytest.raises(ReplayBenchError, match="does more than resize"):
        load_pictures(pictures(4), encoder=str(folder))


def test_a_models_own_code_is_never_run(bert, tmp_path, load_texts):
    folder, trace = shutil.copytree(bert, tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(trace)!r}, 'w')")
    edit(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})
    with pytest.raises(ReplayBenchError, match="needs its own code"):
        load_texts(encoder=str(folder))
    assert not trace.exists()


@pytest.fixture
def downloaded(tmp_path, monkeypatch):
    """Puts a model into the hub's cache, without the files `left_out`. The hub was asked in vain for `not_found`."""
    from huggingface_hub import constants

    def name_of(folder, left_out=None, not_found=None):
        repository = tmp_path / f"models--someone--{tmp_path.name}"
        snapshot = shutil.copytree(folder, repository / "snapshots" / COMMIT)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(COMMIT)
        if left_out:
            (snapshot / left_out).unlink()
        if not_found:
            (repository / ".no_exist" / COMMIT).mkdir(parents=True)
            (repository / ".no_exist" / COMMIT / not_found).touch()
        return f"someone/{tmp_path.name}"

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("REPLAYBENCH_CACHE", str(tmp_path / "cache"))
    return name_of


def test_a_downloaded_model_works_offline(bert, load_texts, downloaded):
    name = downloaded(bert, not_found="modules.json")
    assert hub.resolve(name).revision == COMMIT
    assert (load_texts(encoder=name).x == load_texts(encoder=str(bert)).x).all()


def test_an_image_model_needs_no_files_about_texts(vit, downloaded):
    images = pictures(4)
    assert (load_pictures(images, encoder=downloaded(vit)).x == load_pictures(images, encoder=str(vit)).x).all()


@pytest.mark.parametrize(
    "file", ["modules.json", "1_Pooling/config.json", "sentence_bert_config.json", "tokenizer_config.json"]
)
def test_offline_a_partly_downloaded_model_is_refused(bert, tmp_path, load_texts, downloaded, file):
    whole = with_stages(bert, tmp_path / "whole", {"pooling_mode": "cls"})
    (tmp_path / "whole/sentence_bert_config.json").write_text('{"max_seq_length": 20}')
    name = downloaded(whole, left_out=file)
    for settings in ({"encoder": name}, {"model": f"hf:{name}"}):
        with pytest.raises(ReplayBenchError, match=f"only partly downloaded, and its {file} may be missing"):
            load_texts(**settings)


@pytest.mark.parametrize(
    ("error", "remedy"), [("RepositoryNotFoundError", "check the spelling"), ("GatedRepoError", "accept its terms")]
)
def test_the_hubs_refusals_name_their_remedy(monkeypatch, error, remedy):
    import huggingface_hub

    refusal = getattr(huggingface_hub.errors, error)("refused", response=Mock(headers={}))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", Mock(side_effect=refusal))
    with pytest.raises(ReplayBenchError, match=remedy):
        hub.resolve("someone/missing")


def test_without_the_extra_the_modules_import_and_name_it():
    program = (
        "import sys; sys.modules['transformers'] = sys.modules['peft'] = sys.modules['huggingface_hub'] = None\n"
        "from replaybench import loading as data\n"
        "data.load('mnist-5k', data.ReadOptions(), encoder='facebook/dinov2-small')"
    )
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert error.endswith("pip install 'replaybench[hf]'\n")


def test_minilm_by_name(online, load_texts):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert online(name) == hub.resolve(name).revision
    expected = torch.nn.functional.normalize(own_states(name, TEXTS[1]).mean(0), dim=0)
    np.testing.assert_allclose(load_texts(encoder=name).x[1], expected, atol=1e-5)


def test_dinov2_by_name(online):
    online(name := "facebook/dinov2-small")
    images = pictures(4)
    features = torch.tensor(load_pictures(images, encoder=name).x[:1])
    assert torch.cosine_similarity(features, own_output(name, images[:1]).pooler_output) > 0.98
