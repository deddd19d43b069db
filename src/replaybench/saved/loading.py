"""`load_model`: building a saved run's network again, and giving it its weights."""

import copy
import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from replaybench.analysis.identity import ORIGINAL
from replaybench.data.dataset import Dataset
from replaybench.data.intake import ModelReference
from replaybench.errors import ReplayBenchError, check_type, one_line
from replaybench.families import family_of
from replaybench.methods.base import Method
from replaybench.methods.table import method_of
from replaybench.models.adapting import use_bfloat16
from replaybench.models.building import Build, as_built, checked_build
from replaybench.part_state import load_state
from replaybench.pretrained.hub import Pretrained
from replaybench.pretrained.loading import reopened
from replaybench.pretrained.networks import builder_for
from replaybench.saved import description as form
from replaybench.saved.description import Description, read_description, read_tensors
from replaybench.saved.finding import folder_of_model
from replaybench.saved.model import SavedModel
from replaybench.saved.samples import reader_for
from replaybench.saved.scoring import Scorer, passes
from replaybench.selection.isolation import kept_random_state
from replaybench.spec import Spec
from replaybench.targets import TARGETS
from replaybench.training.devices import device_of
from replaybench.training.inputs import blank_pair

PathLike = str | os.PathLike[str]


def load_model(
    out: PathLike,
    run: str | Mapping[str, Any] | None = None,
    *,
    model: Callable[..., nn.Module] | None = None,
    method: Any = None,
    pretrained: PathLike | None = None,
    device: str = "cpu",
) -> SavedModel:
    """Opens the model that a run with `save_model` kept, ready to predict on raw inputs.

    Args:
        out: The run's output folder, or the model's folder under `files` in it.
        run: Which of several runs to open: its result, its id, or the start of its id.
        model: The function that builds the network, if it was yours. No code is saved with a model.
        method: Your method, if it has a `predict`.
        pretrained: Where the folder of an encoder or a base model is now, if it has moved.
        device: Where the model runs.

    Returns:
        The model, with the methods `predict` and `scores`.
    """
    check_type("out", out, str | os.PathLike, "a folder's path")
    check_type("model", model, Callable | None, "the function that built the run's network")
    check_type("pretrained", pretrained, str | os.PathLike | None, "a model's name or folder")
    check_type("device", device, str, "a name such as cpu or cuda")
    folder, on = folder_of_model(Path(out).expanduser(), run), device_of(device)
    saved = read_description(folder)
    _check_code(folder, saved, {"model": model, "method": method})
    spec = Spec.model_construct(**{**ORIGINAL, **saved.settings, "device": device})
    extras = read_tensors(folder, form.EXTRAS, saved, on)
    outline, source = _outline(saved, extras["scaling"]["kind"]), _pretrained(folder, saved, pretrained)
    with kept_random_state():
        learner = _method(saved, spec, method)
        network = _network(folder, saved, spec, outline, learner, model, source, on)
        if extras.get("family"):
            family_of(spec.model, is_users=False).restore(network, extras["family"])
        vars(learner).update(settings=spec, model=as_built(network), target=TARGETS[saved.target])
        if isinstance(learner, nn.Module):
            learner.to(on)
        load_state(learner, extras["method"])
    if isinstance(learner, nn.Module):
        learner.eval()
    means = read_tensors(folder, form.CLASS_MEANS, saved, on) if form.CLASS_MEANS in saved.checksums else None
    scorer = Scorer(network, learner, means, len(saved.names))
    if extras["probe"] and not passes(scorer, extras["probe"], spec.precision):
        raise ReplayBenchError(
            f"{folder}: with its saved weights, the model does not give the outputs that it gave in the run; use the "
            f"same {' and '.join(saved.users_parts)} as then, and keep all that predicting needs in a state_dict()"
        )
    reader = reader_for(saved, spec, source, str(on))
    return SavedModel(folder, saved, spec, reader, scorer, extras, on)


def _check_code(folder: Path, saved: Description, given: dict[str, Any]) -> None:
    for setting, code in given.items():
        name, part = saved.settings[setting], saved.users_parts.get(setting)
        if code is None and part and part.is_needed:
            raise ReplayBenchError(
                f"{folder}: its {setting} {name} is your own, and code is not saved; "
                f"import it, and give it as load_model(..., {setting}={name.rpartition(':')[2]})"
            )
        # A user's loss or method may have added layers to a built-in network, which then needs a builder too.
        if code is not None and not (part or (setting == "model" and saved.users_parts)):
            raise ReplayBenchError(f"{folder}: its {setting} is the built-in {name}, so leave out `{setting}`")


def _pretrained(folder: Path, saved: Description, given: PathLike | None) -> Pretrained | None:
    reference = saved.intake.encoder or saved.base
    if reference is None:
        if given is not None:
            raise ReplayBenchError(f"{folder}: uses no pretrained model, so leave out `pretrained`")
        return None
    if given is None and saved.whole_copy and (folder / form.PRETRAINED).is_dir():
        reference = ModelReference(str(folder / form.PRETRAINED), saved.whole_copy, is_folder=True)
    return reopened(reference, given, folder, "pretrained")


def _method(saved: Description, spec: Spec, given: Any) -> Method:
    if "method" not in saved.users_parts:
        return method_of(spec.method, {}, saved.method_keywords)
    if given is None:
        return Method()
    if isinstance(given, type):
        given = given(**_taken_by(given, saved.users_parts["method"].keywords))
    return method_of(spec.method, {"method": copy.deepcopy(given)})


def _taken_by(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """The run's hyperparameters, as far as this function has them."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in keywords.items() if name in parameters}


def _outline(saved: Description, kind: Any) -> Dataset:
    """Builders and methods ask a data set for its shapes and names, so this one has those and no real sample."""
    x, rows, names = np.zeros((2, *saved.input_shape), np.int8), np.zeros(2, np.int64), tuple(saved.names)
    outline = Dataset("the saved model", kind, x, rows, rows, names, target=saved.target)
    return outline if outline.has_classes else replace(outline, target_names=names)


def _network(
    folder: Path,
    saved: Description,
    spec: Spec,
    outline: Dataset,
    method: Method,
    users_builder: Callable[..., nn.Module] | None,
    source: Pretrained | None,
    device: torch.device,
) -> nn.Module:
    build: Build | None
    if users_builder:
        part = saved.users_parts.get("model")
        build = partial(users_builder, **_taken_by(users_builder, part.keywords if part else {}))
    elif saved.base and source:
        build = builder_for(source, spec, outline)
    else:
        build = family_of(spec.model, is_users=False).builder(spec, outline)
    assert build is not None
    pair = blank_pair(outline)
    network = method.network(partial(checked_build, build, spec.model, pair, saved.outputs), spec, outline)
    weights = read_tensors(folder, form.WEIGHTS, saved, torch.device("cpu"))
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise ReplayBenchError(
            f"{folder}: its weights do not fit the network; give as `model` a builder of the network as it was at the "
            f"end of the run ({one_line(error):.300})"
        ) from error
    network.to(device)
    if spec.precision == "bf16":
        use_bfloat16(network, pair.to(device))
    return network.eval()
