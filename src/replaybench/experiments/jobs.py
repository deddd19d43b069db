"""From settings to a checked job with an identity."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from replaybench.data import sources
from replaybench.data.dataset import Dataset, ReadOptions
from replaybench.data.factors import with_factors
from replaybench.errors import ReplayBenchError, unknown_name
from replaybench.experiments.user_code import UserFunction, from_callable
from replaybench.experiments.user_files import from_reference, is_reference
from replaybench.models.building import MODELS
from replaybench.selection.strategies import RECIPES, SUFFIXES, own_name, split_suffixes
from replaybench.training import presets
from replaybench.training.checks import refuse_conflicts, unused_settings
from replaybench.training.defaults import resolve
from replaybench.training.devices import check_device_name
from replaybench.training.setup import Setup, strategy_of
from replaybench.training.spec import Spec, checked

# Raise this when a change makes the same settings give other numbers, so that old results are not reused.
RESULTS_REVISION = 1
_STREAM = "scenario tasks class_order task_order order samples_per_task validation standardize"
_BASE = (
    f"{_STREAM} seed model head optimizer momentum weight_decay crop flip base_epochs base_batch base_lr "
    "device threads fast_paths"
)
_SELECTION = ("select", "candidates", "replay_batch", "scoring_norm", "control", "preset")

log = logging.getLogger("replaybench")


@dataclass(frozen=True)
class Job:
    spec: Spec
    unused: frozenset[str]
    dataset: Dataset
    functions: dict[str, UserFunction]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Every setting, with None for those that do not apply."""
        return {name: None if name in self.unused else value for name, value in self.spec.model_dump().items()}

    @cached_property
    def id(self) -> str:
        name = self.spec.method if self.spec.method != "replay" else self.spec.select.split(".py:")[-1]
        name = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-")[:40] or "own"
        return f"{name}-seed{self.spec.seed}-{self._key(self.settings)}"

    @property
    def code(self) -> dict[str, str]:
        return {name: function.checksum for name, function in self.functions.items()}

    def with_seed(self, seed: int) -> "Job":
        return Job(self.spec.model_copy(update={"seed": seed}), self.unused, self.dataset, self.functions)

    def setup(self) -> Setup:
        score, build = (self.functions[name].load() if name in self.functions else None for name in ("select", "model"))
        return Setup(self.spec, self.dataset, score, build)

    def first_task_key(self) -> str | None:
        """Equal for runs whose first task trains alike, or None if this run's strategy has a hand in it."""
        if self.spec.base_epochs:
            return "base-" + self._key({name: self.settings[name] for name in _BASE.split()})
        if self.spec.method != "replay" or self.spec.replay_first_task or not self.spec.fast_paths:
            return None
        if self.setup().strategy.cached_score or self.spec.keep == "gss":
            return None
        return "first-" + self._key({name: value for name, value in self.settings.items() if name not in _SELECTION})

    def _key(self, settings: Mapping[str, Any]) -> str:
        # The checksum stands for where the data lies and how it was read. Leaving out what is unset or at its default
        # lets a later release add settings without renaming the runs made before it.
        skipped = {"data", *(field.name for field in fields(ReadOptions))}
        kept = {
            name: value
            for name, value in settings.items()
            if name not in skipped and value not in (None, Spec.model_fields[name].default)
        }
        code = {name: checksum for name, checksum in self.code.items() if name in settings}
        # The code's checksum stands for where its file lies.
        kept |= {name: kept[name].split(".py:")[-1] for name in code if name in kept}
        identity = json.dumps([RESULTS_REVISION, self.dataset.checksum, kept, code], sort_keys=True)
        return hashlib.sha256(identity.encode()).hexdigest()[:16]


def _with_preset_reading(given: Mapping[str, Any]) -> dict[str, Any]:
    return {**presets.READING.get(given.get("preset", ""), {}), **given}


class JobMaker:
    """Reads each data set and user's file once, however many jobs name it."""

    def __init__(self) -> None:
        self._datasets: dict[object, Dataset] = {}
        self._functions: dict[object, UserFunction] = {}
        self._kept_alive: list[object] = []

    def make(self, settings: Mapping[str, Any]) -> tuple[Job, dict[str, str]]:
        """The job, and the given settings that it cannot use, each with the reason."""
        named = dict(settings)
        functions: dict[str, UserFunction] = {}
        for name in ("select", "model"):
            named[name], function = self._named(settings.get(name))
            functions |= {name: function} if function else {}
        source = settings.get("data")
        source = "mnist-5k" if source is None else os.fspath(source) if isinstance(source, os.PathLike) else source
        named["data"] = source if isinstance(source, str) else "data from Python"
        if isinstance(settings.get("root"), os.PathLike):
            named["root"] = os.fspath(settings["root"])
        given = checked(named)
        if "model" in functions and (suffixes := split_suffixes(given["model"])[1]):
            raise ReplayBenchError(f"a model takes no suffix such as :{suffixes[0]}")
        check_device_name(given.get("device", "auto"))
        score = functions["select"].load() if "select" in functions else None
        strategy = strategy_of(given.get("select", "random"), score)
        if "select" in given and score is None:
            given["select"] = strategy.name
        given = _with_preset_reading(given)
        dataset = self.dataset(source, given)

        spec = resolve(given, dataset, lambda select: strategy_of(select, score))
        unused = unused_settings(spec, dataset)
        spec = spec.model_copy(update={name: Spec.model_fields[name].default for name in unused})
        job = Job(spec, frozenset(unused), dataset, {name: f for name, f in functions.items() if name not in unused})
        refuse_conflicts(spec, dataset, job.setup().strategy)
        return job, {name: reason for name, reason in unused.items() if name in given}

    def dataset(self, source: Any, given: Mapping[str, Any]) -> Dataset:
        given = _with_preset_reading(given)
        options = ReadOptions(**{field.name: given.get(field.name) for field in fields(ReadOptions)})
        factors = given.get("scenario") == "factors"
        key = self._identity(source), options, factors
        if key not in self._datasets:
            dataset = sources.load(source, options)
            for note in dataset.notes:
                log.info("%s", note)
            self._datasets[key] = with_factors(dataset) if factors else dataset
        return self._datasets[key]

    def _named(self, value: Any) -> tuple[Any, UserFunction | None]:
        """A setting's text, and the function that it stands for, if any."""
        head, *suffixes = value if isinstance(value, tuple) and value else (value,)
        if callable(head):
            name, source = own_name(head, RECIPES.keys() | MODELS.keys()), head
        elif isinstance(head, str) and is_reference(head):
            name, source = head, split_suffixes(head)[0]
        else:
            return ":".join(map(str, value)) if isinstance(value, tuple) else value, None
        for suffix in suffixes:
            if suffix not in SUFFIXES:
                raise unknown_name(f"suffix of {name}", suffix, SUFFIXES)
        if (key := self._identity(source)) not in self._functions:
            self._functions[key] = from_callable(source) if callable(source) else from_reference(source)
        return ":".join([name, *suffixes]), self._functions[key]

    def _identity(self, source: object) -> str | int:
        if isinstance(source, str):
            return source
        self._kept_alive.append(source)  # A freed object's id would pass to the next one.
        return id(source)
