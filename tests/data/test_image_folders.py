import shutil
import struct
import unicodedata
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from data.builders import HTML, LFS_POINTER, labels, noise, notes, read, refusal, write, write_idx, write_image
from PIL import Image, features

from replaybench.data.dataset import TEST, TRAIN, VALIDATION


def write_classes(folder, names=("cat", "dog"), count=3, size=(4, 4)):
    for label, name in enumerate(names):
        for index in range(count):
            write_image(folder / name / f"{index}.png", 10 * label + index, size)
    return folder


def beside_plain_images(folder, name, image, **save_options):
    """The data set in which `image` is the first sample."""
    write_classes(folder, size=(4, 4))
    write_image(folder / "cat" / f"-{name}", image, **save_options)
    return read(folder)


def test_three_samples_a_class_are_split_two_to_one(tmp_path):
    dataset = read(write_classes(tmp_path / "pets"))
    assert (dataset.name, dataset.x.shape) == ("pets", (6, 1, 4, 4))
    assert dataset.x[:, 0, 0, 0].tolist() == [0, 1, 2, 10, 11, 12] and labels(dataset) == ["cat"] * 3 + ["dog"] * 3
    assert dataset.y[dataset.part == TEST].tolist() == [0, 1] and "80/20" in notes(dataset)


def test_part_folders_inside_a_wrapper(tmp_path):
    for name, count in (("Training", 3), ("val", 1), ("seg_test", 2)):
        write_classes(tmp_path / "pets" / name, count=count)
    dataset = read(tmp_path, group_column="none")
    assert dataset.part.tolist() == [TRAIN] * 6 + [VALIDATION] * 2 + [TEST] * 4 and not dataset.notes
    assert dataset.x[dataset.part == TEST, 0, 0, 0].tolist() == [0, 1, 10, 11]


@pytest.mark.parametrize("names", [("2", "10", "11"), ("bus", "test", "train")])
def test_class_order_and_classes_named_like_parts(tmp_path, names):
    dataset = read(write_classes(tmp_path, names))
    assert dataset.class_names == names and np.array_equal(dataset.x[:, 0, 0, 0] // 10, dataset.y)


@pytest.mark.parametrize("packing", [None, "zip", "gztar"])
def test_litter_is_skipped_and_accents_match_across_systems(tmp_path, packing):
    source = tmp_path / "set"
    write_classes(source / "train", ("café", "猫"))
    write_classes(source / "test", (unicodedata.normalize("NFD", "café"), "猫"))
    for litter in (".DS_Store", "__MACOSX/train/猫/._0.png", "train/猫/._0.png", "train/猫/Thumbs.db"):
        write(source / litter, b"litter")
    write(source / "train/猫/0.heic", b"the same photo")
    dataset = read(shutil.make_archive(source, packing, tmp_path, "set") if packing else source, group_column="none")
    assert dataset.class_names == ("café", "猫") and dataset.x[:, 0, 0, 0].tolist() == [0, 1, 2, 10, 11, 12] * 2
    assert dataset.notes == ("files that are not readable images are not used: 1 .heic",)


def test_photos_in_an_unreadable_format_are_not_dropped(tmp_path):
    photo = write(write_classes(tmp_path) / "fox/IMG_1.HEIC", b"a photo")
    assert refusal(tmp_path).startswith(f"{photo}: this image format cannot be read")


def test_white_shapes_on_a_clear_ground_stay_visible(tmp_path):
    shapes = np.full((6, 5, 5, 4), 255, np.uint8)
    shapes[..., 3] = 255 * (noise(6, 5, 5) > 127)
    labels = [0, 1] * 3
    for samples in (shapes, [Image.fromarray(shape) for shape in shapes]):
        assert np.array_equal(read((samples, labels)).x[:, 0], shapes[..., 3])


@pytest.mark.parametrize("fourth", [noise(6, 5, 5), 0], ids=["infrared", "padding"])
def test_a_fourth_channel_that_is_no_transparency_is_refused(fourth):
    samples = noise(6, 5, 5, 4, seed=1)
    samples[..., 3] = fourth
    assert "does not look like transparency" in refusal((samples, [0, 1] * 3))


def test_a_list_settles_an_unclear_layout(tmp_path):
    write_classes(tmp_path, ["a/images/day", "a/images/night", "b/images/day", "b/images/night"])
    rows = [f"{file.relative_to(tmp_path).as_posix()},{file.parent.name}" for file in tmp_path.rglob("*.png")]
    write(tmp_path / "list.csv", "\n".join(["path,label", *rows]))
    assert read(tmp_path).class_names == ("day", "night")


def palette_image(colour):
    image = Image.new("P", (4, 4), 1)
    image.putpalette([255, 0, 0, *colour])
    return image


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("upper.PNG", Image.new("RGB", (4, 4), (1, 2, 3)), [1, 2, 3]),
        ("half.png", Image.new("RGBA", (4, 4), (0, 0, 255, 128)), [127, 127, 255]),
        ("clear.png", Image.new("LA", (4, 4), (0, 0)), [255]),
        ("print.JPG", Image.new("CMYK", (4, 4), (255, 0, 0, 0)), [0, 255, 255]),
        ("palette.gif", palette_image((9, 8, 7)), [9, 8, 7]),
        ("grey-palette.png", palette_image((9, 9, 9)), [9]),
        ("bits.bmp", Image.new("1", (4, 4), 1), [255]),
        ("deep.png", Image.fromarray(np.full((4, 4), 257 * 100, np.uint16)), [100]),
        ("float.tif", Image.new("F", (4, 4), 0.2), [51]),
    ],
)
def test_image_modes(tmp_path, name, image, expected):
    dataset = beside_plain_images(tmp_path, name, image)
    assert dataset.x[0, :, 0, 0].tolist() == expected
    assert dataset.x[-1, :, 0, 0].tolist() == [12] * len(expected)


def test_twelve_bit_sets_share_one_scale(tmp_path):
    for index, value in enumerate((0, 819, 1638, 4095)):
        write_image(tmp_path / "ab"[index // 2] / f"{index}.png", Image.fromarray(np.full((4, 4), value, np.uint16)))
    dataset = read(tmp_path)
    assert dataset.x[:, 0, 0, 0].tolist() == [0, 51, 102, 255] and "4095 as white" in notes(dataset)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
def test_exif_rotation(tmp_path, suffix):
    upright = np.zeros((16, 8), np.uint8)
    upright[:8] = 200
    exif = Image.Exif()
    exif[0x0112] = 6
    write_classes(tmp_path, size=(8, 16))
    write_image(
        tmp_path / f"cat/-.{suffix}",
        Image.fromarray(np.rot90(upright)),
        exif=exif,
        quality=100 if suffix == "jpg" else None,
    )
    assert np.array_equal(read(tmp_path).x[0, 0], upright)


def test_sizes(tmp_path):
    large = read(write_classes(tmp_path / "large", size=(400, 300)))
    assert large.x.shape[2:] == (64, 64) and "400x300 pixels were resized to 64x64" in notes(large)
    write_image(write_classes(tmp_path / "mixed", size=(20, 20)) / "dog/odd.png", 77, (50, 9))
    mixed = read(tmp_path / "mixed")
    assert mixed.x.shape[2:] == (20, 20) and (mixed.x[-1] == 77).all() and "2 different sizes" in notes(mixed)
    assert read(tmp_path / "mixed", image_size=7).x.shape[2:] == (7, 7)


def png_declaring(width, height):
    chunks = (b"IHDR" + struct.pack(">2I5B", width, height, 8, 0, 0, 0, 0), b"IDAT")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (HTML, "HTML page"),
        (LFS_POINTER, "LFS pointer"),
        (b"words", "not an image"),
        (png_declaring(10_000, 10_000), "limit of 80,000,000 pixels"),
        (png_declaring(10**6, 10**6), "limit of 80,000,000 pixels"),
    ],
    ids=["html", "lfs", "text", "large", "huge"],
)
def test_a_bad_image_is_named(tmp_path, content, expected):
    bad = write(write_classes(tmp_path) / "dog/bad.png", content)
    message = refusal(tmp_path)
    assert message.startswith(str(bad)) and expected in message


def test_a_truncated_image_is_named_inside_its_archive(tmp_path):
    cut = write_image(write_classes(tmp_path / "set") / "dog/cut.jpg", Image.fromarray(noise(64, 64)))
    write(cut, cut.read_bytes()[:-500])
    assert "set.zip/dog/cut.jpg: corrupt" in refusal(shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set"))


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["train/a", "train/b", "test/a", "test/c"], "no training samples of class 'c'"),
        (["train/a", "train/b", "test/a", "test"], "is in no class folder"),
        (["train_images", "test_images"], "no class folders"),
        (["train/train", "test/test"], "no class folders"),
        (["train", "test/a", "test/b"], "no training samples"),
        (["train/images", "test/images"], "no class folders"),
        (["train/a", "train/b", "extra/a"], "extra: lies beside train"),
        (["photo/a", "photo/b", "sketch/a", "sketch/b", "sketch"], "unclear which level"),
        (["a/train", "a/test", "a/rest", "b/train", "b/test"], "unclear which level"),
        (["a/images", "a/masks", "b/images", "b/masks"], "unclear which level"),
        (["a/1", "a/2", "a/3", "a/4", "b/1", "b/2", "b/5"], "unclear which level"),
        (["a/images/day", "a/images/night", "b/images/day", "b/images/night"], "top folders, or day and its like"),
        (["a"], "at least two"),
        (["."], "no class folders"),
    ],
)
def test_unclear_layouts_are_refused(tmp_path, folders, expected):
    assert expected in refusal(write_classes(tmp_path, folders))


def folders_by_row(dataset, folders):
    """The folder that `write_classes` put each sample in, told by its pixels."""
    return [folders[value // 10] for value in dataset.x[:, 0, 0, 0]]


@pytest.mark.parametrize("layout", ["{domain}/{label}", "{part}/{domain}/{label}", "set/{domain}/{part}/{label}"])
def test_domain_folders_are_tasks(tmp_path, layout):
    cells = [{"part": p, "domain": d, "label": c} for p in ("test", "train") for d in ("art", "photo") for c in "ab"]
    folders = list(dict.fromkeys(layout.format(**cell) for cell in cells))
    dataset = read(write_classes(tmp_path, folders))
    assert (dataset.task_names, dataset.class_names) == (("art", "photo"), ("a", "b"))
    assert folders_by_row(dataset, folders) == [
        layout.format(part="test" if part == TEST else "train", domain=dataset.task_names[task], label=label)
        for part, task, label in zip(dataset.part, dataset.task, labels(dataset), strict=True)
    ]
    assert len(dataset.y) == 3 * len(folders) and "<domain>/<class>" in notes(dataset)


def test_real_cifar100(real_data):
    cifar = read("cifar100", real_data / "cifar100-sample")
    assert (
        np.bincount(cifar.y).tolist() == [30] * 100 and np.bincount(cifar.y[cifar.part == TEST]).tolist() == [6] * 100
    )
    last = max((real_data / "cifar100-sample/test/worm").iterdir())
    assert cifar.y[-1] == 99 and np.array_equal(cifar.x[-1].transpose(1, 2, 0), Image.open(last))


@pytest.mark.parametrize(
    "folders",
    [
        ["a/monday", "a/friday", "b/sunday"],
        ["a/images", "b/images"],
        ["a/monday/left", "a/monday/right", "b/sunday/left", "b/sunday/right"],
        ["a/train", "a/test", "b/train", "b/test"],
        ["a/train_images", "a/test_images", "b/train_images", "b/test_images"],
    ],
)
def test_subfolders_that_are_no_classes(tmp_path, folders):
    dataset = read(write_classes(tmp_path, folders))
    found = folders_by_row(dataset, folders)
    assert dataset.task is None and labels(dataset) == [folder[0] for folder in found]
    assert "test" not in folders[1] or (dataset.part == TEST).tolist() == ["test" in folder for folder in found]


@pytest.mark.parametrize("flat", ["test", "test/test", "test/images", "test/unknown", "test1", "train/images"])
def test_a_flat_folder_in_a_part_is_no_class(tmp_path, flat):
    write(tmp_path / "sample_submission.csv", "id,label\n0,a\n")
    dataset = read(write_classes(tmp_path, ["train/a", "train/b", flat]))
    assert labels(dataset) == ["a"] * 3 + ["b"] * 3 and dataset.x.max() == 12
    assert "have no labels" in notes(dataset) and "80/20" in notes(dataset)


def test_parts_that_were_unpacked_into_their_own_name(tmp_path):
    folders = [f"seg_{part}/seg_{part}/{label}" for part in ("train", "test") for label in "ab"]
    dataset = read(write_classes(tmp_path, folders, count=1))
    assert labels(dataset) == list("abab") and dataset.part.tolist() == [TRAIN, TRAIN, TEST, TEST]


@pytest.mark.parametrize("names", [("bus", "train"), ("test1", "test2"), ("img1", "img2")])
def test_classes_with_plain_names_beside_a_note(tmp_path, names):
    write(tmp_path / "about.txt", "Photos of 2024")
    assert read(write_classes(tmp_path, names)).class_names == names


@pytest.mark.skipif("avif" not in features.get_supported_modules(), reason="this Pillow cannot read AVIF")
def test_avif(tmp_path):
    dataset = beside_plain_images(tmp_path, "a.avif", Image.new("RGB", (4, 4), (200, 100, 50)), quality=100)
    assert np.allclose(dataset.x[0, :, 0, 0], [200, 100, 50], atol=3)


def test_images_that_would_not_fit_the_disk_are_refused_before_the_rest_are_opened(tmp_path, monkeypatch):
    write(write_classes(tmp_path) / "dog/last.png", b"never opened")
    write_image(tmp_path / "cat/colour.png", (1, 2, 3))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=8 * 3 * 100**2 - 1))
    assert "GiB are free; choose a smaller --image-size" in refusal(tmp_path, image_size=100)
    assert "last.png" in refusal(tmp_path, image_size=99)


def test_the_disk_must_hold_all_parts_of_a_named_set(tmp_path, monkeypatch):
    write_idx(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=30 * 100**2 - 1))
    assert "GiB are free; choose a smaller --image-size" in refusal("mnist", tmp_path, image_size=100)
    assert read("mnist", tmp_path, image_size=99).x.shape == (30, 1, 99, 99)
