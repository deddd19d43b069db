"""A run: its settings, its data and the user's code, and the id that follows from them."""

import hashlib
import json
import pickle
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial, update_wrapper
from pathlib import Path
from typing import Any

import torch

from replaybench.analysis.identity import departures, revisions_for
from replaybench.data.cache import open_entry
from replaybench.data.dataset import Dataset
from replaybench.data.scenarios import Task, as_streamed, make_tasks
from replaybench.errors import ReplayBenchError, one_line
from replaybench.families import family_of
from replaybench.methods.table import Parts, parts_of
from replaybench.models.family import Family
from replaybench.part_state import has_state
from replaybench.randomness import Streams
from replaybench.selection.isolation import kept_random_state, seed_global_generators
from replaybench.spec import Scope, Spec, settings_in
from replaybench.targets import TARGETS, Target
from replaybench.training.devices import device_of

_AFTER_BASE, _DRAWS = map(settings_in, (Scope.AFTER_BASE, Scope.DRAWS))


@dataclass(frozen=True)
class UserFunction:
    """Pickled by value, so a worker needs neither the file nor a shared disk, and each run gets a fresh copy."""

    pickled: bytes
    checksum: str
    paths: tuple[str, ...] = ()  # The files and folders that it names, which it may read.

    # Its hyperparameters: all their names, the defaults that are plain values, and the values that differ from those.
    keyword_names: frozenset[str] = frozenset()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    keywords: Mapping[str, Any] = field(default_factory=dict)

    def load(self) -> Any:
        part = pickle.loads(self.pickled)
        if not self.keywords:
            return part
        if not isinstance(part, type):
            return update_wrapper(partial(part, **self.keywords), part)
        try:
            return part(**self.keywords)
        except Exception as error:
            raise ReplayBenchError(f"{part.__name__} cannot be made with {self.keywords}: {one_line(error)}") from error


def loaded(functions: Mapping[str, UserFunction]) -> dict[str, Any]:
    """The model's builder is only marked as present, since no check needs it and it may be large."""
    return {setting: None if setting == "model" else function.load() for setting, function in functions.items()}


def run_id(name: str, seed: int, key: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-")[:40] or "own"
    return f"{name}-seed{seed}-{key}"


class MissingData(Exception):
    """This process cannot see the run's data in the cache."""


class Data:
    """A data set that travels to a worker as its place in the cache."""

    def __init__(self, dataset: Dataset) -> None:
        self.folder, self.checksum = dataset.folder, dataset.checksum
        self.intake = dataset.intake  # The cache's copy lacks what `loading.load` adds.
        self._dataset: Dataset | None = dataset

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_dataset": None}

    def open(self) -> Dataset:
        return self._dataset or _mapped(self.folder, self.checksum)


@lru_cache(maxsize=4)
def _mapped(folder: Path | None, checksum: str) -> Dataset:
    try:
        if folder is not None and (dataset := open_entry(folder)).checksum == checksum:
            return dataset
    except (OSError, ValueError):
        pass
    raise MissingData


@dataclass(frozen=True)
class Run:
    spec: Spec
    unused: frozenset[str]
    data: Data
    functions: dict[str, UserFunction]  # By the setting that names each.
    keywords: Mapping[str, Any] = field(default_factory=dict)  # All the hyperparameters of a built-in method.

    @property
    def dataset(self) -> Dataset:
        return as_streamed(self.data.open(), self.spec)

    @property
    def device(self) -> torch.device:
        return device_of(self.spec.device)

    @property
    def family(self) -> Family:
        return family_of(self.spec.model, is_users="model" in self.functions)

    @property
    def target(self) -> Target:
        return TARGETS[self.dataset.target]

    @property
    def tasks(self) -> list[Task]:
        return make_tasks(self.data.open(), self.spec)

    @cached_property
    def parts(self) -> Parts:
        """For reading what they declare. Training takes `new_parts`, since it changes them."""
        return self.new_parts()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "parts"}

    def new_parts(self) -> Parts:
        if not self.has_users_update:
            return parts_of(self.spec, loaded(self.functions), self.keywords)
        with kept_random_state():  # A part's constructor may make a layer.
            seed_global_generators(Streams(self.spec.seed).at("parts"))
            return parts_of(self.spec, loaded(self.functions), self.keywords)

    @cached_property
    def has_users_update(self) -> bool:
        """Whether the loss or the method is the user's, and so can reach the model itself."""
        return bool(self.functions.keys() & {"loss", "method"})

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Every setting, with None for those that do not apply, and the keywords of the parts."""
        settings = {name: None if name in self.unused else value for name, value in self.spec.model_dump().items()}
        of_users = ({**function.defaults, **function.keywords} for function in self.functions.values())
        for keywords in (self.keywords, *of_users):
            settings |= {name: value for name, value in keywords.items() if settings.get(name) is None}
        return settings

    @cached_property
    def id(self) -> str:
        name = (self.spec.select if self.spec.method == "replay" else self.spec.method).split(".py:")[-1]
        return run_id(name, self.spec.seed, self._key())

    @property
    def code(self) -> dict[str, str]:
        return {name: function.checksum for name, function in self.functions.items()}

    @property
    def named_paths(self) -> list[str] | None:
        """What the user's code names on disk, or None if the run has no code of the user's."""
        users = [
            function for name, function in self.functions.items() if name != "model" or not self.family.is_pretrained
        ]
        return [path for function in users for path in function.paths] if users else None

    def with_seed(self, seed: int) -> "Run":
        run = self.changed(seed=seed)
        vars(run)["parts"] = self.parts  # A user's part may be large, so all seeds share one copy.
        return run

    def changed(self, **settings: Any) -> "Run":
        """The new settings are not checked. Changing one that named the user's code drops that code."""
        functions = {name: function for name, function in self.functions.items() if name not in settings}
        keywords = {} if "method" in settings else self.keywords
        return replace(self, spec=self.spec.model_copy(update=settings), functions=functions, keywords=keywords)

    def first_task_key(self) -> str | None:
        """Runs with the same key can share their first task. None if that task has nothing to share, or may differ."""
        if self.spec.base_epochs:
            return "base-" + self._key(without=_AFTER_BASE)
        parts = self.parts
        if not (parts.method.replays and parts.method.source == "buffer") or self.has_users_update:
            return None
        if self.spec.pretrained_tasks or not self.spec.fast_paths:
            return None
        if parts.storage.needs_host or parts.strategy.cached_score or self.spec.replay_first_task:
            return None
        if has_state(parts.strategy.score):  # The shared checkpoint would hold the state of another run's score.
            return None
        return "first-" + self._key(without=_DRAWS)

    def _key(self, without: Collection[str] = ()) -> str:
        settings = {name: value for name, value in self.settings.items() if name not in without}
        kept = departures(settings)
        if self.spec.device == device_of("auto").type:
            kept.pop("device")
        code = {name: checksum for name, checksum in self.code.items() if name not in without}
        # The checksum identifies the code, so the path of its file is left out.
        kept |= {name: kept[name].split(".py:")[-1] for name in code if name in kept}
        if "model" in kept:
            kept["model"] = self.family.name_in_ids(self.spec.model)
        if keywords := {name: self.functions[name].keywords for name in code if self.functions[name].keywords}:
            kept["keywords"] = keywords
        if self.keywords and "method" not in without:  # Defaults too, so that correcting one gives new ids.
            kept["method keywords"] = dict(self.keywords)
        if revisions := revisions_for(settings):
            kept["revisions"] = revisions
        identity = json.dumps([1, self.data.checksum, kept, code], sort_keys=True)  # Stored ids depend on the 1.
        return hashlib.sha256(identity.encode()).hexdigest()[:16]
