import io
import shutil
import zipfile

import numpy as np
import pytest

from replaybench.data.dataset import TEST, TRAIN, VALIDATION, ReadOptions
from replaybench.errors import ReplayBenchError
from replaybench.raven.data import CONFIGURATIONS, generated_raven, read_raven, reader, write_raven
from replaybench.raven.data.assembly import shrink
from replaybench.raven.data.npz import read_problem

FIRST = "center_single/RAVEN_0_train.npz"
IMAGE = np.full((16, 160, 160), 255, np.uint8)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    write_raven(folder, 12)
    return folder


@pytest.fixture
def tree(written, tmp_path):
    return shutil.copytree(written, tmp_path / "RAVEN-10000")


def read(root, **options):
    return read_raven(ReadOptions(root=str(root), **options))


def refusal(action, *arguments, **options):
    with pytest.raises(ReplayBenchError) as caught:
        action(*arguments, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def npz(**arrays):
    content = io.BytesIO()
    np.savez(content, **arrays)
    return content.getvalue()


def declaring(shape):
    header, content = io.BytesIO(), io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("image.npy", header.getvalue())
    return content.getvalue()


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_reading_written_files_gives_the_generated_data_set(written):
    generated = generated_raven(ReadOptions(per_configuration=12))
    assert generated.checksum == read(written, image_size=32).checksum
    assert (generated.name, generated.kind, generated.x.shape) == ("raven-generated", "puzzles", (84, 16, 32, 32))
    assert generated.part.tolist() == ([TRAIN] * 6 + [VALIDATION] * 2 + [TEST] * 2 + [TRAIN] * 2) * 7
    assert generated.task.tolist() == sorted(list(range(7)) * 12)
    assert " ".join(generated.task_names) == "Center 2x2Grid 3x3Grid Left-Right Up-Down Out-InCenter Out-InGrid"


def test_a_limit_keeps_the_first_problems(written):
    few = read(written, image_size=32, per_configuration=3)
    assert few.checksum == generated_raven(ReadOptions(per_configuration=3)).checksum


@pytest.mark.parametrize(
    ("name", "count"), [("raven-sample", 140), ("iraven-sample", 70), ("raven-fair-sample/RAVEN-F", 70)]
)
def test_published_samples(real_data, name, count):
    dataset = read(real_data / name)
    assert (dataset.x.shape, dataset.x.dtype) == ((count, 16, 80, 80), np.uint8)
    with np.load(real_data / name / "distribute_nine/RAVEN_8_test.npz") as original:
        row = np.flatnonzero(dataset.task == 2)[8]
        assert (dataset.y[row], dataset.part[row]) == (original["target"], TEST)
        assert np.abs(dataset.x[row] - original["image"].reshape(16, 80, 2, 80, 2).mean((2, 4))).max() <= 0.5


def test_written_files_have_the_published_keys(real_data, written):
    for configuration in CONFIGURATIONS:
        name = f"{configuration.folder}/RAVEN_0_train.npz"
        with np.load(written / name) as ours, np.load(real_data / "raven-sample" / name) as theirs:
            forms = [{key: (file[key].dtype, file[key].shape) for key in file} for file in (ours, theirs)]
            assert forms[0] == forms[1]
            assert np.array_equal(ours["structure"], theirs["structure"])
            assert np.array_equal(ours["meta_structure"], theirs["meta_structure"])
            assert np.array_equal(ours["meta_matrix"][:, 6:], theirs["meta_matrix"][:, 6:])
            assert np.array_equal(ours["meta_matrix"][:, :4].sum(1), theirs["meta_matrix"][:, :4].sum(1))


@pytest.mark.parametrize("size", [16, 32, 48, 80, 160])
def test_every_thin_line_survives_shrinking_and_stays_in_its_panel(size):
    panels = np.full((320, 160, 160), 255, np.uint8)
    panels[np.arange(0, 320, 2), np.arange(160)] = 0
    small = shrink(panels, size)
    assert small[0::2].min((1, 2)).max() < 235
    assert small[1::2].min() == 255


def test_the_tree_is_found_below_the_root_among_clutter(tree, tmp_path, monkeypatch):
    (tmp_path / "__MACOSX/center_single").mkdir(parents=True)
    for name in ("._RAVEN_0_train.npz", ".DS_Store", "RAVEN_0_train.xml"):
        (tree / "center_single" / name).write_bytes(b"clutter")
    monkeypatch.setenv("REPLAYBENCH_DATA", str(tmp_path))
    assert len(read_raven(ReadOptions(per_configuration=1)).y) == 7


def test_the_tree_is_found_as_deep_as_other_data_sets(written, tmp_path):
    shutil.copytree(written, tmp_path / "raven/RAVEN-10000/RAVEN-10000")
    assert len(read(tmp_path, per_configuration=1).y) == 7


def test_no_tree_or_several(tree, tmp_path):
    assert "no RAVEN folders" in refusal(read, tree / "center_single")
    assert "not a folder" in refusal(read, tmp_path / "absent")
    other = shutil.copytree(tree, tmp_path / "I-RAVEN")
    assert f"{other}, {tree}" in refusal(read, tmp_path)


def test_files_are_decoded_again_only_after_a_change(tree, monkeypatch):
    before = read(tree, per_configuration=1)
    with monkeypatch.context() as patch:
        patch.setattr(reader, "read_problem", None)
        assert read(tree, per_configuration=1).checksum == before.checksum
    (tree / FIRST).write_bytes(npz(image=IMAGE, target=3))
    assert read(tree, per_configuration=1).x[0].min() == 255


BAD_FILES = {
    "empty": (b"", "empty"),
    "cut short": (npz(image=IMAGE, target=0)[:9000], "corrupt"),
    "changed pixel": (npz(image=IMAGE, target=0).replace(b"\xff" * 64, b"\xfe" * 64, 1), "CRC"),
    "html": (b"\n<!DOCTYPE html><html>Quota exceeded</html>", "HTML"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "LFS"),
    "no target": (npz(image=IMAGE), "'target'"),
    "shape": (npz(image=IMAGE[:9], target=0), "(9, 160, 160)"),
    "dtype": (npz(image=IMAGE.astype(np.int16), target=0), "int16"),
    "oblong": (npz(image=IMAGE[:, :80], target=0), "(16, 80, 160)"),
    "too small": (npz(image=IMAGE[:, :40, :40], target=0), "40x40 cannot be read at 80"),
    "high target": (npz(image=IMAGE, target=8), "target is 8"),
    "negative target": (npz(image=IMAGE, target=-1), "target is -1"),
    "fractional target": (npz(image=IMAGE, target=1.5), "float64"),
    "pickle": (npz(image=IMAGE, target=np.array(None)), "object"),
    "huge": (declaring((16, 10**6, 10**6)), "has shape (16, 1000000, 1000000)"),
    "large, refused unread": (declaring((16, 10**4, 10**4)), "has shape (16, 10000, 10000)"),
    "no pixels": (declaring(IMAGE.shape), "declared shape"),
}


@pytest.mark.parametrize("fault", BAD_FILES)
def test_a_bad_file_is_named(tree, fault):
    content, cause = BAD_FILES[fault]
    (tree / FIRST).write_bytes(content)
    path, _, reason = refusal(read, tree).partition(": ")
    assert path == str(tree / FIRST)
    assert cause in reason


def test_random_damage_is_refused_or_harmless(written, tmp_path):
    whole, (image, target) = (written / FIRST).read_bytes(), read_problem(written / FIRST)
    random, path, refused = np.random.default_rng(0), tmp_path / "damaged.npz", 0
    for position in random.integers(-600, 200, 200):  # The zip directory, and the first headers.
        content = bytearray(whole)
        content[position] ^= int(random.integers(1, 256))
        path.write_bytes(content)
        try:
            found_image, found_target = read_problem(path)
            assert np.array_equal(found_image, image) and found_target == target
        except ReplayBenchError:
            refused += 1
    assert refused > 20


@pytest.mark.parametrize("name", ["RAVEN_0_train (1).npz", "RAVEN_0_val.npz"])
def test_a_stray_file_is_named(tree, name):
    shutil.copy(tree / FIRST, tree / "center_single" / name)
    assert name in refusal(read, tree)


def test_a_missing_or_empty_configuration_is_named(tree):
    shutil.rmtree(tree / "distribute_nine")
    assert "distribute_nine: the 3x3Grid configuration is missing" in refusal(read, tree)
    (tree / "distribute_nine").mkdir()
    assert "distribute_nine: the 3x3Grid configuration has no npz files" in refusal(read, tree)


@pytest.mark.parametrize("options", [{"image_size": 0}, {"image_size": 161}, {"per_configuration": 0}])
def test_options_out_of_range(written, options):
    assert "must be" in refusal(read, written, **options)
    assert "must be" in refusal(generated_raven, ReadOptions(**options))


def test_writing_again_fills_gaps(tree):
    image, _ = read_problem(tree / FIRST)
    (tree / FIRST).unlink()
    write_raven(tree, 13)
    assert np.array_equal(read_problem(tree / FIRST)[0], image)
    assert len(snapshot(tree)) == 7 * 13


@pytest.mark.parametrize(("count", "seed"), [(13, 1), (5, 0)])
def test_writing_never_mixes_with_other_problems(tree, count, seed):
    before = snapshot(tree)
    assert "choose an empty folder" in refusal(write_raven, tree, count, seed)
    assert snapshot(tree) == before


def test_panels_that_are_already_shrunk_are_read_as_they_are(tree):
    full = read(tree, per_configuration=1)
    for configuration, panels, target in zip(CONFIGURATIONS, full.x, full.y, strict=True):
        np.savez_compressed(tree / configuration.folder / "RAVEN_0_train.npz", image=panels, target=target)
    checksum, pixels = full.checksum, np.array(full.x)
    assert read(tree, per_configuration=1).checksum == checksum
    halved = pixels.reshape(7, 16, 40, 2, 40, 2).mean((3, 5))
    assert np.abs(read(tree, per_configuration=1, image_size=40).x - halved).max() <= 0.5
    assert read(tree, per_configuration=1, image_size=32).x.shape == (7, 16, 32, 32)
