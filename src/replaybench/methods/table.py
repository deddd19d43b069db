"""The tables of methods and losses, and a run's parts from their names or from the user's code."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, TypeVar

from replaybench.errors import ReplayBenchError, one_line, unknown_name
from replaybench.families import family_of
from replaybench.memory.policies import Policy, policy_of
from replaybench.methods.agem import AveragedGEM
from replaybench.methods.base import Loss, Method
from replaybench.methods.bic import BiasCorrection
from replaybench.methods.der import DarkExperience
from replaybench.methods.distillation import Distillation
from replaybench.methods.er_ace import Asymmetric
from replaybench.methods.ewc import ElasticWeights
from replaybench.methods.icarl import ICaRL
from replaybench.methods.mkd import MomentumDistillation
from replaybench.methods.moments import NearestMean, StreamingLDA
from replaybench.methods.progressive import Progressive
from replaybench.methods.scr import Contrastive
from replaybench.methods.wa import WeightAligning
from replaybench.models.family import Family
from replaybench.selection import strategies
from replaybench.spec import Spec

_Part = TypeVar("_Part", Loss, Method)
_NO_KEYWORDS: Mapping[str, Any] = MappingProxyType({})


def _plain(kind: type[_Part], **declared: Any) -> _Part:
    part = kind()
    vars(part).update(declared, needs_host=False)
    return part


def _learner(summary: str, schedule: str, source: str | None = None, **declared: Any) -> Method:
    return _plain(Method, summary=summary, schedule=schedule, source=source, **declared)


def _replay_defined_by(setting: str, summary: str) -> Method:
    """Replay with the settings that `settings/authors.py` gives it."""
    return _learner(summary, "stream", "buffer", defined_by=(setting,))


METHODS = {
    "replay": _learner("one pass, with samples replayed from a buffer (partial replay)", "stream", "buffer"),
    "er-ace": _replay_defined_by("loss", "Caccia et al.: replay with an asymmetric loss and a cosine head"),
    "der++": _replay_defined_by("loss", "Buzzega et al.: replay of labels and of stored logits"),
    "scr": _replay_defined_by("loss", "Mai et al.: supervised contrastive replay, tested by class means"),
    "mir": _replay_defined_by("select", "Aljundi et al.: replay of the samples that the new batch would harm most"),
    "aser": _replay_defined_by("select", "Shim et al.: replay by adversarial Shapley value"),
    "mkd": MomentumDistillation(),
    "icarl": ICaRL(),
    "bic": BiasCorrection(),
    "wa": WeightAligning(),
    "generative": _learner(
        "one pass, with samples replayed from a VAE or a GAN",
        "stream",
        "generator",
        needs_softmax=True,
        defaults={"soft_labels": True, "loss_scale": "tasks"},
    ),
    "agem": AveragedGEM(),
    "finetune": _learner("one pass without replay; the lower bound", "stream"),
    "finetune-batch": _learner("several epochs on each new task, without replay", "epochs"),
    "distillation": Distillation(),
    "ewc": ElasticWeights(),
    "progressive": Progressive(),
    "cumulative": _learner("carries on training on all the data so far", "cumulative"),
    "offline": _learner(
        "a new network on all the data so far, until it stops improving; the upper bound",
        "cumulative",
        restarts=True,
        reads=("patience", "min_epochs"),
    ),
    "gdumb": _learner(
        "Prabhu et al.: a new network on a class-balanced buffer alone",
        "buffer",
        "buffer",
        restarts=True,
        needs_classes=True,
        defaults={"keep": "class-balanced"},
        reads=("cutmix", "lr_restarts"),
    ),
    "ncm": NearestMean(),
    "slda": StreamingLDA(),
}
LOSSES = {
    "ce": _plain(Loss, summary="cross-entropy on new and replayed samples"),
    "er-ace": Asymmetric(),
    "der++": DarkExperience(),
    "scr": Contrastive(),
}


@dataclass(frozen=True)
class Parts:
    family: Family
    method: Method
    loss: Loss
    storage: Policy
    strategy: strategies.Strategy

    def by_setting(self) -> dict[str, Any]:
        """The objects that may hold state."""
        return {"method": self.method, "loss": self.loss, "keep": self.storage.rule, "select": self.strategy.score}


def keywords_of(method: str) -> Mapping[str, inspect.Parameter]:
    """The hyperparameters of a built-in method, which are settings just as those of a user's part are."""
    return inspect.signature(type(METHODS[method])).parameters


def parts_of(spec: Spec, users_parts: Mapping[str, Any], keywords: Mapping[str, Any] = _NO_KEYWORDS) -> Parts:
    """`users_parts` holds the user's objects, by the setting that names each. `keywords` are a built-in method's."""
    storage, strategy = policy_of(users_parts.get("keep", spec.keep)), strategy_of(spec.select, users_parts)
    family = family_of(spec.model, is_users="model" in users_parts)
    method = method_of(spec.method, users_parts, keywords)
    return Parts(family, method, loss_of(spec.loss, users_parts), storage, strategy)


def strategy_of(select: str, users_parts: Mapping[str, Any]) -> strategies.Strategy:
    return strategies.parse(
        (users_parts["select"], *strategies.split_suffixes(select)[1]) if "select" in users_parts else select
    )


def method_of(name: str, users_parts: Mapping[str, Any], keywords: Mapping[str, Any] = _NO_KEYWORDS) -> Method:
    method = _part("method", name, users_parts, METHODS, Method, "gradients")
    if keywords:
        method = type(method)(**keywords)
    usable = (("stream", "buffer"), ("mixed", "buffer"), ("stream", None), ("epochs", None), ("cumulative", None))
    if "method" in users_parts and (method.schedule, method.source) not in usable:
        raise ReplayBenchError(f"the schedule and source of method {name} must be one of {', '.join(map(str, usable))}")
    if method.overrides("predict"):
        method.ignores = (*method.ignores, "predict")
    return method


def loss_of(name: str, users_parts: Mapping[str, Any]) -> Loss:
    loss = _part("loss", name, users_parts, LOSSES, Loss, "total")
    if type(loss.draws) is not int or loss.draws < 1:
        raise ReplayBenchError(f"the draws of loss {name} must be a whole number of 1 or more, not {loss.draws!r}")
    if loss.overrides("total"):
        loss.ignores = (*loss.ignores, "loss_scale", "passes")
    return loss


def _part(
    setting: str, name: str, users_parts: Mapping[str, Any], table: Mapping[str, _Part], kind: type[_Part], hook: str
) -> _Part:
    if setting not in users_parts:
        if name not in table:
            raise unknown_name(setting, name, table)
        return copy.deepcopy(table[name])
    part = _users_part(setting, name, users_parts[setting], kind, hook)
    if reserved := next((name for name in ("settings", "model", "target") if hasattr(part, name)), None):
        raise ReplayBenchError(
            f"the run sets self.{reserved} of the {setting} {name}; give your attribute another name"
        )
    for declared in ("reads", "ignores"):
        if isinstance(names := getattr(part, declared), str):
            raise ReplayBenchError(
                f"{declared} of the {setting} {name} must be a tuple of settings, as in ({names!r},)"
            )
        for unknown in set(names) - Spec.model_fields.keys():
            raise unknown_name(f"setting in {declared} of {name}:", unknown, Spec.model_fields)
    return part


def _users_part(setting: str, name: str, given: Any, kind: type[_Part], hook: str) -> _Part:
    if isinstance(given, type) and issubclass(given, kind):
        try:
            return given()
        except Exception as error:
            raise ReplayBenchError(
                f"the {setting} {name} cannot be made; give its arguments as settings: {one_line(error)}"
            ) from error
    if isinstance(given, kind):
        return given
    if isinstance(given, type | Loss | Method) or not strategies.takes(given, 1):
        raise ReplayBenchError(f"the {setting} {name} must be a replaybench.{kind.__name__}, or a function of (step)")
    state = {key: staticmethod(getattr(given, key)) for key in ("state_dict", "load_state_dict") if hasattr(given, key)}
    return type(kind.__name__, (kind,), {hook: staticmethod(given), **state})()
