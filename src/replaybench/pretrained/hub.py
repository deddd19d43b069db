"""From a model's name or folder to the files of one revision."""

import hashlib
import os
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from textwrap import shorten
from typing import Any

from replaybench.data.formats.opening import blaming
from replaybench.errors import ReplayBenchError, one_line

# No pattern matches code.
DESCRIPTIONS = (
    *("config.json", "*processor_config.json", "modules.json", "sentence_bert_config.json", "[0-9]_*/config.json"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.codes"),
)
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # In order of preference.


@dataclass(frozen=True)
class Pretrained:
    name: str
    revision: str  # The hub's commit, or a hash of a folder's content.
    users_folder: Path | None = None

    def folder(self) -> Path:
        """The files of exactly this revision, in whichever process asks."""
        if self.users_folder is None:
            return _snapshot(self.name, self.revision)
        if _content_hash(self.users_folder) != self.revision:
            raise ReplayBenchError(f"{self.name}: the model's files changed during the command; repeat it")
        return self.users_folder

    def file(self, name: str) -> Path | None:
        """One of the model's files, or None if the model has none of that name."""
        if (path := self.folder() / name).exists():
            return path
        if self.users_folder is None and not _is_known_to_lack(self.name, self.revision, name):
            raise ReplayBenchError(
                f"{self.name}: is only partly downloaded, and its {name} may be missing; repeat this once online, "
                f"or give the folder {self.folder()} if the model has no such file"
            )
        return None


def require(package: str) -> None:
    if find_spec(package) is None:
        raise ReplayBenchError(f"pretrained models need {package}: pip install 'replaybench[hf]'")


def resolve(name: str) -> Pretrained:
    """A folder of that name, or else the hub's newest revision, which is asked for once in a process."""
    require("transformers")
    if not name:
        raise ReplayBenchError("the pretrained model has no name; give one from huggingface.co/models, or a folder")
    path = os.path.expanduser(name)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if os.path.isfile(Path(path, "config.json")):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        folder = Path(path).resolve()
        return Pretrained(name, _content_hash(folder), folder)
    if os.path.exists(path):  # noqa: PTH110
        raise ReplayBenchError(f"{name}: not a folder with a config.json; give one that save_pretrained() wrote")
    return Pretrained(name, _snapshot(name, None).name)


@cache
def _snapshot(name: str, revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class SlowDownloadBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 2, "leave": False, "disable": None})

    is_offline = os.environ.get("REPLAYBENCH_OFFLINE", "0") not in ("", "0")
    try:
        for weights in _WEIGHTS:
            wanted = [*DESCRIPTIONS, weights, weights.replace("*", "") + ".index.json"]
            options = {"allow_patterns": wanted, "local_files_only": is_offline, "tqdm_class": SlowDownloadBar}
            folder = Path(snapshot_download(name, revision=revision, **options))
            if any(folder.glob(weights)) and (folder / "config.json").exists():
                return folder
    except errors.HFValidationError:
        raise ReplayBenchError(f"{name}: no such folder, and not a name such as distilbert/distilgpt2") from None
    except errors.IncompleteSnapshotError:
        raise ReplayBenchError(f"{name}: is only partly downloaded; repeat this once online") from None
    except errors.GatedRepoError:
        raise ReplayBenchError(f"{name}: accept its terms on huggingface.co, then run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise ReplayBenchError(
            f"{name}: no such folder, and no such model on huggingface.co; "
            "check the spelling, or run `hf auth login` if it is private"
        ) from None
    except Exception as error:
        reason = "REPLAYBENCH_OFFLINE is set" if is_offline else shorten(one_line(error.__cause__ or error), 70)
        raise ReplayBenchError(
            f"{name}: not downloaded yet, and cannot be now ({reason}); "
            "check the name and the connection, or give a folder with the model"
        ) from error
    raise ReplayBenchError(f"{name}: has no config.json and weights that transformers reads; choose another model")


def _is_known_to_lack(name: str, revision: str, file: str) -> bool:
    """Offline, the hub's cache may hold only the files that another program asked for."""
    from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

    try:
        return all(listed.path != file for listed in get_cached_repo_tree(name, revision=revision))
    except errors.CachedRepoTreeNotFoundError:
        # The cache also remembers each file that was asked for and not found.
        return try_to_load_from_cache(name, file, revision=revision) is not None


def _content_hash(folder: Path) -> str:
    with blaming(folder, "a model"):
        # Deeper folders may be a trainer's checkpoints, or this command's own results.
        every = (path.relative_to(folder).as_posix() for path in (*folder.glob("*"), *folder.glob("[0-9]_*/*")))
        names = sorted(name for name in every if any(fnmatchcase(name, pattern) for pattern in DESCRIPTIONS + _WEIGHTS))
        stats = [(folder / name).stat() for name in names]
        stamps = ((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)
        return _hash_of(folder, tuple(names), tuple(stamps))


@cache
def _hash_of(folder: Path, names: tuple[str, ...], stamps: object) -> str:
    """The stamps only tell when to read the files again."""
    digest = hashlib.sha256()
    for name in names:
        with (folder / name).open("rb") as file:
            digest.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]
