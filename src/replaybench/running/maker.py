"""From settings to a checked run."""

import logging
import os
import pickle
from collections.abc import Container, Mapping
from dataclasses import fields
from typing import Any

from replaybench import loading
from replaybench.analysis.identity import ORIGINAL
from replaybench.data.dataset import Dataset, ReadOptions
from replaybench.data.factors import with_factors
from replaybench.data.reading import refuse_fractions_as_classes
from replaybench.errors import ReplayBenchError, unknown_name
from replaybench.families import MODELS, family_of
from replaybench.memory.policies import POLICIES
from replaybench.methods.base import Method, Part
from replaybench.methods.table import LOSSES, METHODS, method_of, parts_of, strategy_of
from replaybench.running.user_code import from_callable
from replaybench.running.user_parts import built_in_keywords, from_reference, is_reference, with_keywords
from replaybench.selection.strategies import RECIPES, SUFFIXES, name_of_users_part, split_suffixes
from replaybench.settings import presets
from replaybench.settings.checks import refuse_conflicts, unused_settings
from replaybench.settings.defaults import resolve
from replaybench.settings.limits import refuse_absurd
from replaybench.settings.protocols import with_protocols_data
from replaybench.spec import Scope, checked, settings_in, without_keywords
from replaybench.training.devices import check_device_name
from replaybench.training.run import Data, Run, UserFunction, loaded

# Names that a user's function may not pass for.
_BUILT_IN: dict[str, Container[str]] = {"method": METHODS, "loss": LOSSES, "keep": POLICIES}
_BUILT_IN |= dict.fromkeys(("select", "model"), RECIPES.keys() | MODELS.keys())
_PATHS = ("root", "encoder")
_PREPARING = ("encoder", "per_class", "max_tokens", "device")
UNKNOWN = "in a run with no part that takes it"

log = logging.getLogger("replaybench")


def _with_preset_reading(given: Mapping[str, Any]) -> dict[str, Any]:
    return {**presets.READING.get(given.get("preset", ""), {}), **given}


class RunMaker:
    """Reads each data set and user's file once, however many runs name it."""

    def __init__(self) -> None:
        self._datasets: dict[object, Dataset] = {}
        self._functions: dict[object, UserFunction] = {}
        self._kept_alive: list[object] = []
        self.keyword_names: set[str] = set()  # Of all the parts so far.

    def make(self, settings: Mapping[str, Any]) -> tuple[Run, dict[str, str]]:
        """The run, and the given settings that it cannot use, each with the reason."""
        settings = with_protocols_data(settings)
        named = without_keywords(settings)
        functions: dict[str, UserFunction] = {}
        for name in settings_in(Scope.CODE):
            named[name], function = self._named(name, settings)
            functions |= {name: function} if function else {}
        source = settings.get("data")
        source = "mnist-5k" if source is None else os.fspath(source) if isinstance(source, os.PathLike) else source
        named["data"] = source if isinstance(source, str) else "data from Python"
        named |= {name: os.fspath(path) for name in _PATHS if isinstance(path := settings.get(name), os.PathLike)}
        refuse_absurd(given := checked(named))
        if given.get("target") == "class":
            del given["target"]
        check_device_name(given.get("device", "auto"))
        defining = method_of(given.get("method", "replay"), loaded(functions)).defined_by
        overruled = {name: given.pop(name) for name in defining if name in given}
        functions = {name: function for name, function in functions.items() if name not in overruled}
        users_parts = loaded(functions)
        strategy = strategy_of(given.get("select", "random"), users_parts)
        if "select" in given and "select" not in users_parts:
            given["select"] = strategy.name
        given = _with_preset_reading(given)
        dataset = self.dataset(source, given)
        if settings.get("target") is None:
            refuse_fractions_as_classes(dataset)

        spec = resolve(given, dataset, users_parts)
        if (parts := parts_of(spec, users_parts)).method.keeps_sums and parts.family.is_pretrained:
            raise ReplayBenchError(f"method={spec.method} fine-tunes no model; give that as an --encoder instead")
        unused = unused_settings(spec, dataset, parts)
        spec = spec.model_copy(update={name: ORIGINAL.get(name) for name in unused})
        used_functions = {name: function for name, function in functions.items() if name not in unused}
        if travelling := parts.family.travelling_builder(spec, dataset):
            used_functions["model"] = UserFunction(pickle.dumps(travelling[0]), checksum=travelling[1])
        keywords = {} if "method" in functions else built_in_keywords(spec.method, settings)
        self.keyword_names |= keywords.keys()
        taken = {name for function in used_functions.values() for name in function.keyword_names} | keywords.keys()
        unknown = [name for name in settings.keys() - named.keys() - taken if settings[name] is not None]
        run = Run(spec, frozenset([*unused, *unknown]), Data(dataset), used_functions, keywords)
        refuse_conflicts(spec, dataset, run.parts)
        reasons = {name: reason for name, reason in unused.items() if name in given and name not in taken}
        reasons |= dict.fromkeys(unknown, UNKNOWN)
        for name, value in overruled.items():
            if value != getattr(spec, name):
                reasons[name] = f"with method {spec.method}, which has {name}={getattr(spec, name)}"
        return run, reasons

    def method(self, value: Any, settings: Mapping[str, Any]) -> Method:
        name, function = self._named("method", {**settings, "method": value})
        return method_of(
            checked({"method": name}).get("method", "replay"), {"method": function.load()} if function else {}
        )

    def dataset(self, source: Any, given: Mapping[str, Any]) -> Dataset:
        given = _with_preset_reading(given)
        options = ReadOptions(**{field.name: given.get(field.name) for field in fields(ReadOptions)})
        factors = given.get("scenario") == "factors"
        model = given["model"] if family_of(given.get("model", "mlp"), is_users=True).is_pretrained else None
        preparing = {name: given.get(name) for name in _PREPARING}
        if factors and preparing["encoder"]:
            raise ReplayBenchError("scenario=factors alters images, but an encoder leaves only their features")
        key = self._identity(source), options, factors, model, *(preparing | {"device": None}).values()
        if key not in self._datasets:
            dataset = loading.load(source, options, model=model, **preparing)
            for note in dataset.notes:
                log.info("%s", note)
            self._datasets[key] = with_factors(dataset) if factors else dataset
        return self._datasets[key]

    def _named(self, setting: str, settings: Mapping[str, Any]) -> tuple[Any, UserFunction | None]:
        """A setting's text, and the function that it stands for, if any."""
        value = settings.get(setting)
        head, *suffixes = value if isinstance(value, tuple) and value else (value,)
        if callable(head) or isinstance(head, Part):
            name, source = name_of_users_part(head, _BUILT_IN[setting]), head
        elif isinstance(head, str) and is_reference(head):
            name, source = head, split_suffixes(head)[0]
        else:
            return ":".join(map(str, value)) if isinstance(value, tuple) else value, None
        if setting != "select" and (every := [*split_suffixes(name)[1], *suffixes]):
            raise ReplayBenchError(f"a {setting} takes no suffix such as :{every[0]}")
        for suffix in suffixes:
            if suffix not in SUFFIXES:
                raise unknown_name(f"suffix of {name}", suffix, SUFFIXES)
        if (key := self._identity(source)) not in self._functions:
            self._functions[key] = from_reference(source) if isinstance(source, str) else from_callable(source)
        function = with_keywords(self._functions[key], setting, settings)
        self.keyword_names |= function.keyword_names
        return ":".join([name, *suffixes]), function

    def _identity(self, source: object) -> str | int:
        if isinstance(source, str):
            return source
        self._kept_alive.append(source)  # A freed object's id would pass to the next one.
        return id(source)
