"""Checked downloads, from the first mirror that works."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from replaybench.data.progress import DownloadBar
from replaybench.errors import ReplayBenchError

_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class Download:
    mirrors: tuple[str, ...]
    sha256: dict[str, str]  # By file name.


_KERAS = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
_TORONTO = ("https://www.cs.toronto.edu/~kriz/", "https://cave.cs.toronto.edu/kriz/")
DOWNLOADS = {
    "mnist": Download(
        ("https://ossci-datasets.s3.amazonaws.com/mnist/", "https://storage.googleapis.com/cvdf-datasets/mnist/"),
        {
            "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        },
    ),
    "fashion-mnist": Download(
        (_KERAS, "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"),
        {
            "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        },
    ),
    "cifar10": Download(
        _TORONTO, {"cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"}
    ),
    "cifar100": Download(
        _TORONTO, {"cifar-100-binary.tar.gz": "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"}
    ),
    "banking77": Download(
        (
            "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/"
            "57ec275d8078af65b7731c2a98be812d844a6d6b/banking_data/",
        ),
        {
            "train.csv": "b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b",
            "test.csv": "d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d",
        },
    ),
}


def download(name: str, root: Path, remark: str = "") -> Path:
    """Fetch the files that `root/name` lacks, and return that folder. Files that are there are never replaced.

    Only downloads are held to a checksum, so that a repacked copy loads.
    """
    folder, source = root / name, DOWNLOADS[name]
    users_mirror = os.environ.get("REPLAYBENCH_MIRROR")
    mirrors = (f"{users_mirror.rstrip('/')}/{name}/",) if users_mirror else source.mirrors
    missing = [file for file in source.sha256 if not (folder / file).exists()]
    for index, file in enumerate(missing):
        if failure := _fetch(mirrors, folder / file, source.sha256[file]):
            raise ReplayBenchError(
                f"{name} is not under {root}{remark}, and its download failed ({failure}); "
                f"put {', '.join(missing[index:])} from {mirrors[0]} into {folder}, or point --root at a copy"
            )
    return folder


def _fetch(mirrors: tuple[str, ...], target: Path, sha256: str) -> str | None:
    """Downloads the file. Returns None on success, and otherwise why every mirror failed."""
    if os.environ.get("REPLAYBENCH_OFFLINE", "0") not in ("", "0"):
        return "REPLAYBENCH_OFFLINE is set"
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    failures = []
    for mirror in mirrors:
        try:
            with DownloadBar(target.name) as bar:
                fetcher = pooch.HTTPDownloader(bar, chunk_size=1 << 16, timeout=_TIMEOUT_SECONDS)
                pooch.retrieve(mirror + target.name, f"sha256:{sha256}", target.name, target.parent, downloader=fetcher)
        except OSError as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            failures.append(f"HTTP {status}" if status else error.strerror or type(error).__name__)
        except ValueError:
            failures.append("wrong checksum")
        else:
            return None
    return f"{target.name}: {', '.join(dict.fromkeys(failures))}"
