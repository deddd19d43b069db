"""The field's protocols, as tables of plain settings. docs/protocols.md gives their sources and what still differs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from replaybench.errors import check_name
from replaybench.spec import Spec

Settings = Mapping[str, Any]
QUICK = ":quick"
_ANY = 0  # In place of a buffer size, for values that do not depend on it.


@dataclass(frozen=True)
class Protocol:
    summary: str
    settings: Settings  # The stream, network, optimiser and augmentation. They win over a method's own form.
    quick: Settings  # What its small form changes.
    replay: Settings = field(default_factory=dict)  # How its plain replay works. A method's own form wins over these.
    # The values that its paper used, by learner and then by buffer size.
    learners: Mapping[str, Mapping[int, Settings]] = field(default_factory=dict)


def _rates(by_memory: Mapping[int, float], **shared: Any) -> dict[int, Settings]:
    return {memory: {"lr": lr, **shared} for memory, lr in by_memory.items()}


def _der(lr: float, alpha: float, beta: float, **more: Any) -> Settings:
    return {"lr": lr, "der_alpha": alpha, "der_beta": beta, **more}


_WHOLE_STREAM = {"samples_per_task": "all", "validation": 0.0}
_PLAIN = {"momentum": 0.0, "weight_decay": 0.0, "crop": 0, "flip": False}
_ONE_JOINED_BATCH = {"exclude_current": False, "replay_first_task": True, "loss_scale": "mean", "passes": "joint"}
_AT_TASK_ENDS = {"storing": "task-share"}
_QUICK_MNIST = {"data": "mnist-5k", "samples_per_task": 400, "test_per_task": 100}
_QUICK_COLOUR = {"samples_per_task": 128, "test_per_task": 50, "resnet_width": 8}

_BUZZEGA = {**_WHOLE_STREAM, **_PLAIN, "optimizer": "sgd", "memory": 500}
_BUZZEGA_MNIST = {**_BUZZEGA, "data": "mnist", "model": "mlp", "mlp_width": 100, "mlp_init": "xavier", "epochs": 1}
_BUZZEGA_COLOUR = {
    **_BUZZEGA,
    "scenario": "class",
    "model": "resnet18",
    "resnet_width": 64,
    "batch": 32,
    "replay_batch": 32,
    "crop": 4,
    "crop_fill": "black",
    "flip": True,
    "test_within_tasks": True,
}
_EVERY_EPOCH = {**_ONE_JOINED_BATCH, "storing": "every-epoch"}
_TWENTY_TASKS = {**_BUZZEGA_MNIST, "tasks": 20, "batch": 128, "replay_batch": 128}
_GDUMB_ON_CIFAR100 = {"keep": "reservoir", "batch": 32, "epochs": 250, "lr": 0.05, "cutmix": 1.0, "weight_decay": 1e-6}

_ONLINE = {
    **_WHOLE_STREAM,
    **_PLAIN,
    "scenario": "class",
    "class_order": "seeded",
    "model": "resnet18",
    "resnet_width": 64,
    "pixel_mean": [0.0, 0.0, 0.0],
    "pixel_std": [1.0, 1.0, 1.0],
    "optimizer": "adam",
    "lr": 0.0005,
    "epochs": 1,
    "batch": 10,
    "replay_batch": 64,
    "flip": True,
    "distort": True,
}
_ONLINE_LEARNERS: dict[str, dict[int, Settings]] = {"replay": {_ANY: {}}, "mkd": {_ANY: {}}}

# Each category's first object, and then five objects at a time: the j-th of the first five categories, or of the rest.
_CORE50_OBJECTS = [f"o{5 * category + place}" for place in range(1, 6) for category in range(10)]
_QUICK_CORE50 = {**_QUICK_COLOUR, "image_size": 32}

PROTOCOLS = {
    "buzzega-split-mnist": Protocol(
        "Buzzega et al., 2020: all of MNIST in five tasks, seen once by a small MLP",
        {**_BUZZEGA_MNIST, "scenario": "class", "tasks": 5, "batch": 10, "replay_batch": 10},
        _QUICK_MNIST,
        _ONE_JOINED_BATCH,
        {
            "finetune": _rates({_ANY: 0.03}),
            "replay": _rates({200: 0.01, 500: 0.1, 5120: 0.1}),
            "der++": {
                200: _der(0.03, 0.2, 1.0, replay_batch=128),
                500: _der(0.03, 1.0, 0.5),
                5120: _der(0.1, 0.2, 0.5, replay_batch=64),
            },
            "agem": _rates({200: 0.1, 500: 0.1}, replay_batch=128, **_AT_TASK_ENDS),
            "gss": _rates({200: 0.1, 500: 0.1}, batch=128),
            "icarl": _rates({200: 0.1, 500: 0.1}),
        },
    ),
    "buzzega-permuted-mnist": Protocol(
        "the same with 20 tasks, each of them all the digits with their pixels permuted",
        {**_TWENTY_TASKS, "scenario": "permuted"},
        _QUICK_MNIST,
        _ONE_JOINED_BATCH,
        {
            "finetune": _rates({_ANY: 0.2}),
            "replay": _rates({200: 0.2, 500: 0.2, 5120: 0.2}),
            "der++": {200: _der(0.1, 1.0, 1.0), 500: _der(0.2, 1.0, 0.5), 5120: _der(0.2, 0.5, 1.0)},
            "agem": _rates({200: 0.1, 500: 0.1}, **_AT_TASK_ENDS),
            "gss": {200: {"lr": 0.2, "replay_batch": 10}, 500: {"lr": 0.1}},
        },
    ),
    "buzzega-rotated-mnist": Protocol(
        "the same with 20 tasks, each of them all the digits turned by one angle",
        {**_TWENTY_TASKS, "scenario": "rotated"},
        _QUICK_MNIST,
        _ONE_JOINED_BATCH,
        {
            "finetune": _rates({_ANY: 0.2}),
            "replay": _rates({200: 0.2, 500: 0.2, 5120: 0.2}),
            "der++": {200: _der(0.1, 1.0, 0.5), 500: _der(0.2, 0.5, 1.0), 5120: _der(0.2, 0.5, 0.5)},
            "agem": _rates({200: 0.1, 500: 0.3}, **_AT_TASK_ENDS),
            "gss": {200: {"lr": 0.2, "replay_batch": 10}, 500: {"lr": 0.2}},
        },
    ),
    "buzzega-cifar10": Protocol(
        "Buzzega et al., 2020: CIFAR-10 in five tasks of 50 epochs, with a full ResNet-18",
        {
            **_BUZZEGA_COLOUR,
            "data": "cifar10",
            "tasks": 5,
            "epochs": 50,
            "pixel_mean": [0.4914, 0.4822, 0.4465],
            "pixel_std": [0.2470, 0.2435, 0.2615],
        },
        {**_QUICK_COLOUR, "epochs": 2},
        _EVERY_EPOCH,
        {
            "finetune": _rates({_ANY: 0.1}),
            "replay": _rates({200: 0.1, 500: 0.1, 5120: 0.1}),
            "der++": {200: _der(0.03, 0.1, 0.5), 500: _der(0.03, 0.2, 0.5), 5120: _der(0.03, 0.1, 1.0)},
            "icarl": _rates({200: 0.1, 500: 0.1, 5120: 0.03}, weight_decay=1e-5),
        },
    ),
    "buzzega-cifar100": Protocol(
        "its sequel, Boschini et al., 2022: CIFAR-100 in ten such tasks, with a falling rate",
        {
            **_BUZZEGA_COLOUR,
            "data": "cifar100",
            "tasks": 10,
            "epochs": 50,
            "lr_drops": [35, 45],
            "pixel_mean": [0.5071, 0.4867, 0.4408],
            "pixel_std": [0.2675, 0.2565, 0.2761],
        },
        {**_QUICK_COLOUR, "epochs": 2, "lr_drops": [1]},
        _EVERY_EPOCH,
        {
            "replay": _rates({500: 0.1, 2000: 0.1}),
            "der++": {500: _der(0.03, 0.1, 0.5), 2000: _der(0.03, 0.1, 0.5)},
            "icarl": _rates({500: 0.3, 2000: 0.3}, weight_decay=1e-5),
            "bic": _rates({500: 0.03, 2000: 0.03}),
            "er-ace": _rates({500: 0.03, 2000: 0.03}, head="linear", replay_first_task=False),
            "gdumb": {500: {**_GDUMB_ON_CIFAR100, "momentum": 0.9}, 2000: {**_GDUMB_ON_CIFAR100, "momentum": 0.0}},
        },
    ),
    "buzzega-tiny-imagenet": Protocol(
        "Buzzega et al., 2020: Tiny-ImageNet in ten tasks of 100 epochs",
        {
            **_BUZZEGA_COLOUR,
            "data": "tiny-imagenet",
            "tasks": 10,
            "epochs": 100,
            "pixel_mean": [0.4802, 0.4480, 0.3975],
            "pixel_std": [0.2770, 0.2691, 0.2821],
        },
        {**_QUICK_COLOUR, "epochs": 2, "image_size": 32},
        _EVERY_EPOCH,
        {
            "finetune": _rates({_ANY: 0.03}),
            "replay": _rates({200: 0.1, 500: 0.03, 5120: 0.1}),
            "der++": {200: _der(0.03, 0.1, 1.0), 500: _der(0.03, 0.2, 0.5), 5120: _der(0.03, 0.1, 0.5)},
            "icarl": _rates({200: 0.03, 500: 0.03, 5120: 0.03}, weight_decay=1e-5),
        },
    ),
    "vandeven-mnist": Protocol(
        "van de Ven et al., 2022: split MNIST, 2,000 steps a task; --scenario shared-labels is its domain form",
        {
            **_WHOLE_STREAM,
            **_PLAIN,
            "data": "mnist",
            "scenario": "class",
            "tasks": 5,
            "model": "mlp",
            "mlp_width": 400,
            "optimizer": "adam",
            "lr": 0.001,
            "steps_per_task": 2000,
            "batch": 128,
            "replay_batch": 128,
            "memory": 1000,
        },
        {**_QUICK_MNIST, "steps_per_task": 20},
        {**_AT_TASK_ENDS, "loss_scale": "tasks"},
        {
            "finetune": {_ANY: {}},
            "replay": {1000: {}},
            "agem": {1000: {}},
            "icarl": {1000: {}},
            "offline": {_ANY: {"steps_per_task": 10_000, "patience": "off"}},
        },
    ),
    "online-cifar10": Protocol(
        "Michel et al., 2024: CIFAR-10 seen once, with a full ResNet-18 and strong augmentation",
        {**_ONLINE, "data": "cifar10", "tasks": 5, "memory": 500},
        _QUICK_COLOUR,
        _ONE_JOINED_BATCH,
        _ONLINE_LEARNERS,
    ),
    "online-cifar100": Protocol(
        "the same on CIFAR-100, in ten tasks",
        {**_ONLINE, "data": "cifar100", "tasks": 10, "memory": 2000},
        _QUICK_COLOUR,
        _ONE_JOINED_BATCH,
        _ONLINE_LEARNERS,
    ),
    "core50-ni": Protocol(
        "Lomonaco and Maltoni, 2017: CORe50's new instances, a recording of all 50 objects in each of 8 tasks",
        {**_WHOLE_STREAM, "data": "core50", "scenario": "domain", "tasks": 8, "shuffle_tasks": "all"},
        _QUICK_CORE50,
    ),
    "core50-nc": Protocol(
        "CORe50's new classes: ten objects, and then five in each of 8 tasks",
        {
            **_WHOLE_STREAM,
            "data": "core50",
            "scenario": "class",
            "tasks": [10] + [5] * 8,
            "class_order": _CORE50_OBJECTS,
            "shuffle_tasks": "later",
            "pooled_test": True,
        },
        _QUICK_CORE50,
    ),
}
NO_PROTOCOL = Protocol("", {}, {})


def protocol_of(name: str | None) -> Protocol:
    """A name may end in `:quick`, for the protocol's small form."""
    if name is None:
        return NO_PROTOCOL
    check_name("protocol", name.removesuffix(QUICK), PROTOCOLS)
    protocol = PROTOCOLS[name.removesuffix(QUICK)]
    return replace(protocol, settings={**protocol.settings, **protocol.quick}) if name.endswith(QUICK) else protocol


def with_protocols_data(given: Settings) -> dict[str, Any]:
    """Adds what the protocol says about reading the data, which must be known before there is a data set."""
    name = given.get("protocol")
    stated = protocol_of(name).settings if isinstance(name, str) else {}
    reading = (setting for setting in ("data", "image_size") if setting in stated and given.get(setting) is None)
    return {**given, **{setting: stated[setting] for setting in reading}}


def learner_of(spec: Spec) -> str:
    """Papers list as a method what may be plain replay with another loss, or with GSS's storage, here."""
    if spec.method != "replay":
        return spec.method
    if spec.loss in ("der++", "er-ace"):
        return spec.loss
    return "gss" if spec.keep == "gss" else "replay"


@dataclass(frozen=True)
class Entry:
    """A line of a protocol's table of learners."""

    learner: str
    memory: int
    settings: Settings


def entry_for(protocol: Protocol, spec: Spec, has_source: bool) -> Entry | None:
    """The learner's line at the nearest buffer size. Without one, that of fine-tuning or plain replay stands in."""
    in_turn = [learner_of(spec), *["finetune"] * (not has_source), "replay"]
    if (learner := next((name for name in in_turn if name in protocol.learners), None)) is None:
        return None
    lines = protocol.learners[learner]
    wanted = max(lines) if spec.memory == "unbounded" else spec.memory
    memory = _ANY if _ANY in lines else min(lines, key=lambda size: abs(math.log(size / wanted)))
    return Entry(learner, memory, lines[memory])


def borrowed_values(spec: Spec, has_source: bool, used: Settings) -> str | None:
    """Says which values a run has, if its protocol gives none for its learner or buffer size."""
    if spec.protocol is None:
        return None
    entry, learner = entry_for(protocol_of(spec.protocol), spec, has_source), learner_of(spec)
    if entry is None:
        lack = "fixes only the stream, so the rest is not a paper's"
    elif entry.learner != learner:
        lack = f"has no published values for {learner}"
    elif entry.memory not in (_ANY, spec.memory):
        lack = f"has no published values for {learner} with memory={spec.memory}; the nearest are for {entry.memory}"
    else:
        return None
    shown = dict.fromkeys(["optimizer", "lr", "batch", "replay_batch", "epochs", *(entry.settings if entry else ())])
    values = ", ".join(f"{name}={used[name]}" for name in shown if used[name] is not None)
    return f"protocol {spec.protocol} {lack}. This run has {values}"
