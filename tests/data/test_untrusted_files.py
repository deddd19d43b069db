import io
import os
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import pytest
from data.builders import noise, refusal

from replaybench.data.formats import archives
from replaybench.data.formats.pickles import read_pickled_dict
from replaybench.errors import ReplayBenchError


def unpickled(content):
    return read_pickled_dict(io.BytesIO(content), "batch.pkl")


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("protocol", range(6))
def test_arrays_survive_every_pickle_protocol(protocol):
    arrays = {"c": noise(3, 4), "fortran": np.asfortranarray(noise(3, 4) / 7), "big": np.arange(3, dtype=">i4")}
    found = unpickled(pickle.dumps({**arrays, "list": [np.int64(7)]}, protocol))
    assert all(np.array_equal(found[key], array) for key, array in arrays.items()) and found["list"] == [7]


def test_a_python_2_pickle():
    content = (
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x01K\x03\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89T\x03\x00\x00\x00\x00\x80\xfftbs."
    )
    assert unpickled(content)["data"].tolist() == [[0, 128, 255]]


def test_a_pickle_runs_no_code(tmp_path):
    with pytest.raises(ReplayBenchError, match=r"batch\.pkl: the pickle asks for '\w+\.mkdir'"):
        unpickled(pickle.dumps({"data": Calls(os.mkdir, (str(tmp_path / "made"),))}))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (pickle.dumps({"data": np.array([None])}), "object are not allowed"),
        (pickle.dumps({"data": Calls(np.ndarray, (0,), (1, (10**12,), np.dtype("u1"), False, b"x"))}), "1 bytes"),
        (b"\x80\x04\x8e" + struct.pack("<Q", 2**40) + b".", "declares a size"),
        (b"\x80\x02}r\xff\xff\xff\x7f.", "declares a size"),
        (pickle.dumps({"data": noise(9)}, 2)[:-1], "ends too early"),
    ],
    ids=["objects", "shape", "length", "memo", "cut"],
)
def test_pickles_with_objects_or_false_sizes_are_refused(content, expected):
    with pytest.raises(ReplayBenchError, match=expected):
        unpickled(content)


@pytest.mark.parametrize(("shape", "expected"), [((10**6, 10**6), "over the limit"), ((10**9,), "declared shape")])
def test_an_npz_header_is_not_believed(tmp_path, shape, expected):
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "|u1", "fortran_order": False, "shape": shape})
    assert expected in refusal(tmp_path / "data.npz")


@pytest.mark.parametrize("name", ["../outside.png", "a/../../outside.png", "..\\outside.png", "{}/outside.png"])
def test_an_archive_cannot_write_outside_its_folder(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr(name.format(tmp_path), b"content")
    with pytest.raises(ReplayBenchError, match="points outside"):
        archives.unpack(tmp_path / "set.zip", tmp_path / "inside")
    assert [path.name for path in tmp_path.rglob("*")] == ["set.zip"]


def test_links_and_oversized_archives_are_refused(tmp_path, monkeypatch):
    link = tarfile.TarInfo("cat")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(tmp_path / "set.tar", "w") as archive:
        archive.addfile(link)
    assert "'cat' is a link" in refusal(tmp_path / "set.tar")

    with zipfile.ZipFile(tmp_path / "set.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros.csv", bytes(2000))
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 1999)
    assert "over the limit" in refusal(tmp_path / "set.zip")
