"""From a learner that has finished to the files of its model."""

import logging
import tempfile
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from replaybench.data.cache import cache_folder
from replaybench.data.repeats import Repeated
from replaybench.errors import ReplayBenchError, explaining_os_errors
from replaybench.part_state import UnsavableState, saved_state
from replaybench.pretrained.exporting import export
from replaybench.pretrained.hub import resolve
from replaybench.pretrained.loading import reference_to
from replaybench.pretrained.networks import HubBuilder
from replaybench.saved import description as form
from replaybench.saved.description import Description, SavedTask, UsersPart
from replaybench.saved.scoring import Scorer, probe_of
from replaybench.selection.isolation import isolated
from replaybench.spec import Scope, settings_in
from replaybench.training.evaluation import class_means
from replaybench.training.inputs import blank_pair, medians
from replaybench.training.learner import Learner


def files_of_model(learner: Learner) -> dict[str, bytes]:
    run, network, model = learner.run, learner.network, learner.model_to_test()
    dataset, spec = network.dataset, learner.spec
    files = {form.WEIGHTS: form.as_file(model.state_dict())}
    means = None
    if spec.predict == "ncm" and (found := class_means(network, model, learner.source.stored_rows())):
        means = {"classes": found.classes, "means": found.means}
        files[form.CLASS_MEANS] = form.as_file(means)
    users_parts = _users_parts(learner)
    files[form.EXTRAS] = form.as_file(_extras(learner, model, means, is_probed=bool(users_parts)))
    builder = run.functions["model"].load() if run.family.is_pretrained else None
    exported, whole_copy = _exported(builder, model) if builder else ({}, None)
    description = Description(
        target=dataset.target,
        names=list(dataset.class_names if dataset.has_classes else dataset.target_names),
        tasks=[SavedTask(name=task.name, classes=task.classes.tolist()) for task in network.tasks],
        seen_classes=sorted(set(learner.classes_so_far().tolist())),
        intake=run.data.intake,
        input_shape=tuple(blank_pair(dataset).shape[1:]),
        outputs=learner.parts.loss.outputs or network.target.width(dataset),
        settings=spec.model_dump(exclude=set(settings_in(Scope.MACHINE))),
        method_keywords=dict(run.keywords),
        users_parts=users_parts,
        base=reference_to(builder.pretrained) if builder else None,
        whole_copy=whole_copy,
        checksums={name: form.checksum_of(content) for name, content in files.items()},
    )
    # The description comes last, so that a folder with one is whole.
    return files | exported | {form.DESCRIPTION: description.model_dump_json(indent=1).encode()}


def _users_parts(learner: Learner) -> dict[str, UsersPart]:
    """The user's code that can change what the model computes."""
    run = learner.run
    needed = {"method": learner.parts.method.overrides("predict", "network", "as_tested_on"), "loss": False}
    needed |= {} if run.family.is_pretrained else {"model": True}
    return {
        setting: UsersPart(keywords={**function.defaults, **function.keywords}, is_needed=needed[setting])
        for setting, function in sorted(run.functions.items())
        if setting in needed
    }


def _extras(learner: Learner, model: nn.Module, means: dict[str, Tensor] | None, is_probed: bool) -> dict[str, Any]:
    network, method, intake = learner.network, learner.parts.method, learner.run.data.intake
    dataset, scaling, target_scale = network.dataset, network.inputs.scaling, network.inputs.target_scale
    if intake.columns and intake.table and intake.table.fills_gaps:  # New rows may have gaps where the run's had none.
        fill = medians(dataset, network.tasks[0].train, range(dataset.x.shape[1]))
        scaling = replace(scaling, fill=torch.from_numpy(fill))
    extras: dict[str, Any] = {
        "scaling": {name: value.cpu() if torch.is_tensor(value) else value for name, value in vars(scaling).items()},
        "target_scale": None if target_scale is None else torch.tensor(target_scale),
        "origins": torch.tensor(dataset.origins) if isinstance(dataset, Repeated) else None,
        "family": learner.run.family.beside_weights(model),
        "method": None,
        "probe": None,
    }
    if method.overrides("predict"):
        with suppress(UnsavableState):  # If the state matters to its predictions, the probe shows that on loading.
            extras["method"] = saved_state(method)
    if is_probed:
        scorer, shape = Scorer(model, method, means, len(dataset.class_names)), tuple(blank_pair(dataset).shape[1:])
        with network.cost.watching(False), isolated(method) if isinstance(method, nn.Module) else nullcontext():
            extras["probe"] = probe_of(scorer, shape, dataset.kind, learner.spec.precision, network.device)
    return extras


def _exported(builder: HubBuilder, model: nn.Module) -> tuple[dict[str, bytes], str | None]:
    """The files for transformers or PEFT, and their revision if `load_model` can do with them alone."""
    # Files in the cache do not count among those that a user's code has read.
    with explaining_os_errors("use", cache_folder()):
        cache_folder().mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".exported-", dir=cache_folder().absolute())
    with scratch:
        folder = Path(scratch.name)
        try:
            export(builder, model, folder)
        except ReplayBenchError as error:  # The training is worth more than this copy of it.
            logging.getLogger("replaybench").warning("%s; only load_model opens this model", error)
            return {}, None
        paths = sorted(filter(Path.is_file, folder.rglob("*")))
        files = {f"{form.PRETRAINED}/{path.relative_to(folder).as_posix()}": path.read_bytes() for path in paths}
        return files, None if builder.lora_rank else resolve(scratch.name).revision
