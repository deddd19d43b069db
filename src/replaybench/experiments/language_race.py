"""How much a language model should replay. Every run of the race is the call of `trainer_for` that is advised."""

import gc
import hashlib
import io
import logging
import math
import os
import statistics
import tempfile
import time
from collections.abc import Mapping
from contextlib import redirect_stdout
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from replaybench.analysis.statistics import FEWEST_SEEDS
from replaybench.analysis.summary import SectionSummary, summarise
from replaybench.analysis.text import counted
from replaybench.deploy.trainer import Tuning, loaded_strategy, prepared, trainer_for
from replaybench.errors import Interrupted, ReplayBenchError
from replaybench.experiments.advice import FIRST_SEED, UNMEASURED, Advice
from replaybench.experiments.design import Design
from replaybench.experiments.findings import Watch, train_design
from replaybench.experiments.judging import design_judgement
from replaybench.experiments.procedure import Procedure
from replaybench.experiments.race import as_budget
from replaybench.experiments.shares import CHANGED_ANSWERS, DIVERGENCE, RISE_IN_LOSS, Forgetting, choose_share
from replaybench.pretrained.chats import is_chat
from replaybench.pretrained.corpora import paths_in
from replaybench.pretrained.documents import starts_with_chat
from replaybench.pretrained.hub import resolve
from replaybench.pretrained.loading import config_of, quietly
from replaybench.pretrained.networks import PREFIX
from replaybench.pretrained.request_files import requests_given
from replaybench.pretrained.self_replay import checked_requests
from replaybench.running.execution import Execution
from replaybench.running.judged_run import JudgedRun
from replaybench.selection.isolation import kept_random_state
from replaybench.selection.strategies import parse
from replaybench.version import __version__

_SHARES = (0.25, 0.0, 0.05, 0.5)  # The first is the Trainer's default. The baseline and the strategies replay it.

# The runner ends a worker when the budget is spent, but a run in this process has to stop itself.
_DEADLINE = ContextVar("deadline", default=math.inf)
_GRACE = 1  # Seconds, after which the runner knows too that the time is up.
_LOSSES_BEFORE: dict[str, dict[str, float]] = {}  # By a race's fingerprint, since its runs all start alike.

log = logging.getLogger("replaybench")

Arms = dict[str, dict[str, Any]]


class _Unwatched(JudgedRun):
    """The fingerprint covers its data and its model, so its result need not list the files that it opens."""

    @property
    def named_paths(self) -> Any:
        return None


def is_for_language_model(settings: Mapping[str, Any]) -> bool:
    """Without a target, it is if a model that writes text is given chats."""
    target, model = settings.get("target"), settings.get("model")
    if target is not None:
        return isinstance(target, str) and target == "next-token"
    if not isinstance(model, str) or not model.startswith(PREFIX) or settings.keys() & {"label_column", "text_column"}:
        return False
    try:
        has_chats = any(starts_with_chat(path, settings.get("encoding")) for path in paths_in(settings.get("data")))
    except ReplayBenchError:  # Other data has other readers, which say what is wrong with it.
        return False
    return has_chats and _writes_text(model.removeprefix(PREFIX))


def _writes_text(name: str) -> bool:
    kind = type(config_of(resolve(name)))
    import transformers

    return kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING


def recommend_share(
    settings: dict[str, Any],
    selects: list[Any],
    procedure: Procedure,
    execution: Execution,
    command: str,
    watch: Watch | None,
) -> Advice:
    deadline = time.monotonic() + (procedure.budget or 0)
    if settings.keys() & {"replay_share", "replay_batch"}:
        raise ReplayBenchError("recommend chooses how much to replay; compare --sweep replay_share=... tries others")
    if procedure.metric:
        raise ReplayBenchError("a language model is judged by both what it forgets and its new loss; leave out metric")
    threads, shared = settings.get("threads", 1), {name: settings[name] for name in settings if name != "threads"}
    shared, names, forgetting, fingerprint = _checked(shared, selects)
    arms = _arms(selects, has_old_files=len(names) > 1)
    if not procedure.budget:
        label = next(iter(arms))
        return Advice(label, f"That is the Trainer's default. {UNMEASURED}", shared | arms[label], None)

    forgetting = forgetting if procedure.within is None else replace(forgetting, tolerated=procedure.within)
    calls = {label: {"fingerprint": fingerprint, **shared, **arm} for label, arm in arms.items()}
    design = _design(calls, ",".join(names), forgetting, threads)
    log.info("racing %s, with %d seeds each", ", ".join(arms), FEWEST_SEEDS)
    design.budget = max(0, deadline - time.monotonic())
    earlier = _DEADLINE.set(deadline + _GRACE)
    try:
        # Seed by seed, so that a short budget still tries every arm once.
        findings = train_design(design, execution, command, watch=watch, opening=lambda _: [design.runs(block=1)])
    finally:
        _DEADLINE.reset(earlier)
    if findings.failures:
        raise ReplayBenchError("; ".join(findings.failure_lines()))
    [section] = summarise(findings.plan, findings.results)
    if findings.out_of_time:
        label = next(iter(arms))
        reason = _what_is_lacking(section, execution.width(design.first_runs()))
    else:
        label, reason = choose_share(section, {label: arm["replay_share"] for label, arm in arms.items()}, forgetting)
    return Advice(label, reason, shared | arms[label], None, is_decided=not findings.out_of_time, findings=findings)


def _checked(settings: dict[str, Any], selects: list[Any]) -> tuple[dict[str, Any], tuple[str, ...], Forgetting, str]:
    """The typed settings with the main defaults, the files' names, how forgetting is judged, and a fingerprint."""
    given: dict[str, Any] = {"model": None, "data": None} | settings
    tuning = prepared(**given, select=selects[0] if selects else None)
    typed = tuning.spec.model_dump(include={*settings, "lr", "batch", "epochs"} - {"model", "data"})
    data = given["data"]
    typed |= {"target": "next-token", "pretrained_tasks": len(tuning.rows) - 1}
    typed["data"] = list(map(os.fspath, data)) if isinstance(data, list | tuple) else os.fspath(data)
    prompts = settings.get("replay_prompts")
    requests = None if prompts is None else checked_requests(requests_given("replay_prompts", prompts))
    if isinstance(prompts, str | os.PathLike):
        typed["replay_prompts"] = os.fspath(prompts)
    elif requests:
        typed["replay_prompts"] = list(requests)
    of_one_file = CHANGED_ANSWERS if is_chat(tuning.base.tokenizer) else DIVERGENCE
    forgetting = RISE_IN_LOSS if len(tuning.rows) > 1 else of_one_file
    return {"model": given["model"]} | settings | typed, tuning.names, forgetting, _fingerprint(tuning, requests)


def _fingerprint(tuning: Tuning, requests: object) -> str:
    """It is part of each run's id, so that runs on other data, weights or code are not taken for finished ones."""
    base = tuning.base
    described = __version__, base.source.revision, base.tokenizer.chat_template, tuning.spec, tuning.names, requests
    digest = hashlib.sha256(repr(described).encode())
    for rows in (part for file in tuning.rows for part in (file.train, file.validation)):
        digest.update(repr([len(row["labels"]) for row in rows]).encode())
        for row in rows:
            digest.update(row["input_ids"].tobytes() + row["labels"].tobytes())
    return digest.hexdigest()[:16]


def _arms(selects: list[Any], has_old_files: bool) -> Arms:
    kind = "random" if has_old_files else "self-replay"
    arms: Arms = {f"{kind} at {share:.0%}" if share else "no replay": {"replay_share": share} for share in _SHARES}
    for select in selects:
        if (name := parse(loaded_strategy(select)).name) != "random":
            label = f"{name}:hard" if name == "loss" else name  # A bare "loss at 25%" would read as a figure.
            if (label := f"{label} at {_SHARES[0]:.0%}") in arms:
                raise ReplayBenchError(f"select lists two strategies called {name}")
            arms[label] = {"replay_share": _SHARES[0], "select": select}
    if selects and len(arms) == len(_SHARES):
        raise ReplayBenchError("select needs a strategy other than random")
    return arms


def _design(calls: Arms, name: str, forgetting: Forgetting, threads: Any) -> Design[JudgedRun]:
    design = design_judgement(
        _measured,
        calls,
        baseline=None,
        seeds=range(FIRST_SEED, FIRST_SEED + FEWEST_SEEDS),
        metric=forgetting.metric,
        higher_is_better=False,
        threads=threads,
        procedure=Procedure(within=forgetting.tolerated),
    )
    design.title, design.sections[0].title = f"How much to replay on {name}", name
    for arm in design.sections[0].arms:
        if "select" not in calls[arm.label]:  # A strategy may be the user's code, whose files have to be watched.
            arm.run = _Unwatched(arm.label, arm.run.arguments, arm.run.function, arm.run.spec)
    return design


def _measured(seed: int, fingerprint: str, **settings: Any) -> dict[str, float]:
    from transformers import PrinterCallback, TrainerCallback

    class Deadline(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if time.monotonic() > _DEADLINE.get():
                raise Interrupted

    gc.collect()  # The last run's model is held by a reference cycle.
    source = resolve(settings["model"].removeprefix(PREFIX))
    with quietly(source, "be tuned"), redirect_stdout(io.StringIO()), tempfile.TemporaryDirectory() as scratch:
        trainer = trainer_for(**settings, seed=seed, out=scratch, arguments={"disable_tqdm": True})
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(Deadline)
        if fingerprint not in _LOSSES_BEFORE:
            with kept_random_state():  # The printed call does not measure first, and must train alike.
                _LOSSES_BEFORE[fingerprint] = _losses(trainer)
        drift, after = trainer.train().metrics, _losses(trainer)
    before = _LOSSES_BEFORE[fingerprint]
    new = {"new_loss": after.pop("new"), "new_loss_before": before["new"]}
    if after:  # A gain on one old file must not hide a loss on another.
        return {RISE_IN_LOSS.metric: max(after[name] - before[name] for name in after), **new}
    return {CHANGED_ANSWERS.metric: 100 * drift["drift_changed"], DIVERGENCE.metric: drift["drift_kl"], **new}


def _losses(trainer: Any) -> dict[str, float]:
    figures = trainer.evaluate()
    return {name: figures[f"eval_{name}_loss"] for name in trainer.eval_dataset}


def _what_is_lacking(section: SectionSummary, workers: int) -> str:
    seconds = [run["cost"]["train_s"] for arm in section.arms for run in arm.runs]
    left = FEWEST_SEEDS * len(section.arms) - len(seconds)
    if not seconds:
        return (
            f"The budget ran out before one of the {left} runs had finished, and an unfinished run is lost. "
            "Repeat the command with a much larger budget, or race on less data with --samples-per-task."
        )
    return (
        f"The budget ran out with {counted(left, 'run')} left. Repeat the command with a budget of about "
        f"{as_budget(left * statistics.median(seconds) / min(workers, left))}, and it carries on."
    )
