"""The last look at runs before they train, for which their streams and models must be built."""

import logging
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from types import FunctionType
from weakref import WeakSet

import psutil
import torch
from torch import Tensor, UntypedStorage, nn

from replaybench.data.limits import GIB
from replaybench.errors import Diverged, ReplayBenchError, naming_arm
from replaybench.models.adapting import allow_lone_samples, emulates_bfloat16
from replaybench.part_state import UnsavableState
from replaybench.running.worker import failure
from replaybench.selection.isolation import evaluation_copy, isolated, norm_layers
from replaybench.settings.protocols import borrowed_values
from replaybench.training.devices import device_of, repeatable_process
from replaybench.training.evaluation import final_features
from replaybench.training.inputs import blank_pair
from replaybench.training.network import initial_model
from replaybench.training.rehearsal import try_users_parts
from replaybench.training.run import Run

log = logging.getLogger("replaybench")


def preflight(runs: Sequence[Run], given: Collection[str], runs_here: bool, labels: Mapping[str, str]) -> None:
    """Refuses what cannot run, prints the tasks, and warns of `given` settings that will change nothing.

    `labels` holds the arm of each run in a comparison, by its id.
    """
    has_norm: dict[object, bool] = {}
    per_sample: dict[object, int] = {}
    scoring_norm_matters = False
    for run in runs:
        strategy, spec = run.parts.strategy, run.spec
        if runs_here:
            run.device  # noqa: B018  A device that is not there is refused.
        key = (
            spec.model,
            spec.mlp_width,
            spec.resnet_width,
            spec.adapter,
            run.dataset.checksum,
            spec.predict,
            spec.method if run.parts.method.keeps_sums else "",
        )
        run.tasks  # noqa: B018  A stream that cannot be made is refused here, without blaming an arm.
        with naming_arm(labels.get(run.id), ReplayBenchError):
            _refuse_short_stream(run)
            if key not in has_norm:
                has_norm[key], per_sample[key] = _look_at_model(run)
            if runs_here:
                refuse_large_batches(run, per_sample[key])
            # A plain score function is not tried here. In a worker, even a crash of it stops only its own runs.
            has_object = "select" in run.functions and not isinstance(strategy.score, FunctionType | partial)
            if runs_here and not spec.control and (has_object or run.functions.keys() - {"model", "select"}):
                _try_users_parts(run)
        scoring_norm_matters |= has_norm[key] and not (strategy.is_blind and run.parts.storage.is_blind)
    for lines in dict.fromkeys([_described(run) for run in runs]):
        log.info("%s", lines)
    notes = (borrowed_values(run.spec, run.parts.method.source is not None, run.settings) for run in runs)
    for note in dict.fromkeys(filter(None, notes)):
        log.warning("%s", note)
    if runs_here and any(run.spec.precision == "bf16" and emulates_bfloat16(run.device) for run in runs):
        log.warning("this device has no bf16 instructions and only emulates them, which is slower than float32")
    if "scoring_norm" in given and any(run.spec.scoring_norm != "running" for run in runs) and not scoring_norm_matters:
        log.warning("scoring_norm changes nothing here: nothing is scored by a model with batch norm")
    for name in ("reestimate_norm", "freeze_norm"):
        if name in given and any(getattr(run.spec, name) for run in runs) and not any(has_norm.values()):
            log.warning("%s changes nothing here: the model has no batch norm", name)


def _look_at_model(run: Run) -> tuple[bool, int]:
    """Whether it has batch norm, and the bytes that a sample takes in a pass."""
    with repeatable_process(1):
        model, pair = evaluation_copy(initial_model(run)), blank_pair(run.dataset)
        allow_lone_samples(model, pair[:1])  # It names a layer that cannot take the one sample that is tried below.
        if run.spec.predict == "ncm":
            final_features(model, pair)
        return bool(norm_layers(model)), bytes_per_sample(model, pair)


def _refuse_short_stream(run: Run) -> None:
    spec = run.spec
    if spec.scenario != "blurry" and spec.replay_share == "off":
        return
    steps = [len(task.train) // spec.batch for task in run.tasks]
    if spec.scenario == "blurry" and spec.eval_every > sum(steps):
        raise ReplayBenchError(f"eval_every is {spec.eval_every}, but this blurry stream has {sum(steps)} steps")
    replaying = steps[max(spec.pretrained_tasks, not spec.replay_first_task) :]
    if spec.replay_share != "off" and replaying and min(replaying) * spec.batch * (spec.replay_share or 1) < 0.5:
        raise ReplayBenchError(f"a task is too short for batch={spec.batch} at replay_share={spec.replay_share}")


def _try_users_parts(run: Run) -> None:
    try:
        with repeatable_process(run.spec.threads):
            try_users_parts(run)
    except Diverged:
        pass
    except UnsavableState as reason:
        log.warning("%s", reason)
    except (Exception, SystemExit) as error:
        if run.functions.keys() - {"model", "select"}:
            raise ReplayBenchError(failure(error).reason) from error
        # A score's fault costs only its own arm, and is then reported with its runs.
        log.warning("in a trial of a few steps, %s", failure(error).reason)


def _described(run: Run) -> str:
    names, spec = run.dataset.class_names, run.spec
    has_classes = run.dataset.kind != "puzzles" and run.target.has_classes
    varies = spec.class_order == "seeded" or run.settings["task_order"] == "by-seed"
    varies |= spec.scenario in ("blurry", "rotated") or spec.shuffle_tasks != "none"
    lines = [f"{run.dataset.name}, {spec.scenario} scenario" + f" (the order of seed {spec.seed})" * varies]
    for number, task in enumerate(run.tasks, start=1):
        classes = ", ".join(names[label] for label in task.classes) if len(task.classes) <= 10 else len(task.classes)
        held = f"classes {classes}" if isinstance(classes, str) else f"{classes} classes"
        what = held if spec.scenario == "class" else task.name + f", {held}" * has_classes
        use = "to replay" if number <= spec.pretrained_tasks else "to learn"
        scored = "to test on" if spec.evaluate_on == "test" else "to validate on"
        lines.append(f"  task {number}: {what}; {len(task.train):,} samples {use} and {len(task.test):,} {scored}")
    return "\n".join(lines)


def bytes_per_sample(model: nn.Module, pair: Tensor) -> int:
    """What a pass keeps for its gradient. As the difference between two samples and one, it leaves out the weights."""
    return _bytes_kept(model, pair) - _bytes_kept(model, pair[:1].clone())


def refuse_large_batches(run: Run, per_sample: int) -> None:
    """A step needs more than is counted here, so nothing that would fit is refused."""
    spec, parts, sizes = run.spec, run.parts, [len(task.train) for task in run.tasks]
    stream = sum(sizes)
    stored = stream if spec.memory == "unbounded" else min(spec.memory, stream)
    at_hand = {
        "batch": {"cumulative": stream, "buffer": stored}.get(parts.method.schedule, max(sizes)),
        "base_batch": sizes[0],
        "replay_batch": spec.replay_batch if parts.method.source == "generator" else min(stored, stream - sizes[-1]),
    }
    room = _room_on(device_of(spec.device))
    for name, most in at_hand.items():
        needed = min(run.settings[name] or 0, most) * per_sample // (2 if spec.precision == "bf16" else 1)
        if needed > room:
            raise ReplayBenchError(
                f"{name}={run.settings[name]} needs at least {needed / GIB:,.1f} GiB of memory with model "
                f"{spec.model} on these samples, and there are {room / GIB:,.1f} GiB; lower it"
            )


def _bytes_kept(model: nn.Module, x: Tensor) -> int:
    seen: WeakSet[UntypedStorage] = WeakSet()
    sizes = []

    def count_and_drop(tensor: Tensor) -> None:
        if tensor.layout == torch.strided and (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            sizes.append(storage.nbytes())

    with isolated(model), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count_and_drop, lambda _: x):
        model(x)
    return sum(sizes)


def _room_on(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    room, process = psutil.virtual_memory().total + psutil.swap_memory().total, psutil.Process()
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        return min(room, limit - process.memory_info().vms)
    return room
