"""Printing a recommendation, with Python that builds and saves what it advises."""

import os
from collections.abc import Mapping
from itertools import chain, count
from typing import Any

from replaybench.analysis.summary import summarise
from replaybench.analysis.tables import metrics_table
from replaybench.cli.terminal import say, table_lines
from replaybench.data.user.columns import FEATURE
from replaybench.deploy.batches import READING
from replaybench.experiments.advice import Advice
from replaybench.training.run import Run

_LONGEST_LINE = 100


def show_advice(advice: Advice) -> None:
    print()
    if advice.run is None and advice.findings:  # The race's table has only the forgetting, and not the new loss.
        [section] = summarise(advice.findings.plan, advice.findings.results)
        if table := metrics_table(section):
            print(*table_lines(table), "", sep="\n")
    opening = f"Use {advice.choice}." if advice.is_decided else f"Undecided. For now, start from {advice.choice}."
    say(f"{opening} {advice.reason}")
    print(f"\n{python_lines(advice)}")


def python_lines(advice: Advice) -> str:
    """Users' paths and names appear only through `repr`, so that they stay text."""
    if (run := advice.run) is None:
        return "\n".join(_tuning(advice.settings))
    typed = {name: run.settings[name] for name in [*advice.settings, "lr"] if run.settings.get(name) is not None}
    return "\n".join(_fitting(run, typed) if advice.suits_classifier else _running(run, typed))


def _tuning(settings: Mapping[str, Any]) -> list[str]:
    # These two only say what the call does anyway.
    needed = {name: value for name, value in settings.items() if name not in ("target", "pretrained_tasks")}
    return [
        "from replaybench.deploy import trainer_for",
        "",
        *_on_less_data(settings),
        _call("trainer = trainer_for", needed | {"out": _unused_path("tuned-model")}),
        "trainer.train()",
        "trainer.save_model()",
    ]


def _fitting(run: Run, settings: Mapping[str, Any]) -> list[str]:
    spec = run.spec
    reading = {name: value for name, value in settings.items() if name in READING}
    of_encoder = {name: settings[name] for name in ("encoder", "device") if name in settings and spec.encoder}
    columns = [name for name, role in run.dataset.columns if role == FEATURE]
    difference = "with a correction for small classes" + (", on random features" if spec.encoder else "")
    return [
        "from replaybench import IncrementalClassifier",
        "from replaybench.deploy import labelled_batches",
        "",
        f"# Like {spec.method} it keeps only sums. It differs in being LDA {difference}.",
        _call("model = IncrementalClassifier", of_encoder),
        _call("batches = labelled_batches", {"data": spec.data} | reading),
        "for samples, labels in batches:",
        "    model.partial_fit(samples, labels)",
        f"model.save({_unused_path('classifier')!r})",
        "# model.predict(samples) names their classes, and partial_fit adds new ones at any time.",
        *[f"# A sample has the columns {columns!r}."] * (0 < len(columns) <= 20),
    ]


def _running(run: Run, settings: Mapping[str, Any]) -> list[str]:
    spec, out = run.spec, _unused_path("trained-model")
    lines = [
        "import replaybench",
        "",
        *_on_less_data(settings),
        _call("result = replaybench.run", {**settings, "out": out, "save_model": True}),
        *_loading(run, out),
    ]
    if run.parts.method.replays:
        lines += ["", *(_in_a_trainer(run) if run.family.is_pretrained else _in_a_loop(run))]
    if spec.average:
        lines.append(f"# Before training: averaged = replaybench.parts.AveragedWeights(model, {spec.average:.2g})")
        lines.append("# Call averaged.update() after each step, and predict with averaged.model.")
    if spec.preset:
        lines.append("# The preset's other parts are in replaybench.parts. For a loop with them, see")
        lines.append("# examples/best_recipe.py in replaybench's repository.")
    return lines


def _loading(run: Run, out: str) -> list[str]:
    if "model" in run.functions and not run.family.is_pretrained:
        return [f"# Code is not saved, so import your builder: replaybench.load_model({out!r}, model=build)"]
    return [
        f"model = replaybench.load_model({out!r}, result)",
        "# model.predict(samples) takes them raw, as your data has them.",
    ]


def _call(function: str, keywords: Mapping[str, Any]) -> str:
    arguments = [f"{name}={value!r}" for name, value in keywords.items()]
    if len(line := f"{function}({', '.join(arguments)})") <= _LONGEST_LINE:
        return line
    return "\n".join([f"{function}(", *(f"    {argument}," for argument in arguments), ")"])


def _unused_path(name: str) -> str:
    """The code must not replace an earlier model, which may be the very one that it starts from."""
    names = chain([name], (f"{name}-{number}" for number in count(2)))
    return next(name for name in names if not os.path.lexists(name))


def _on_less_data(settings: Mapping[str, Any]) -> list[str]:
    limits = [name for name in ("samples_per_task", "per_class") if settings.get(name, "all") != "all"]
    return [
        f"# This is the call that the advice is for. Without {' and '.join(limits)}, it trains on more data."
    ] * bool(limits)


def _in_a_loop(run: Run) -> list[str]:
    spec = run.spec
    buffer = [repr(None if spec.memory == "unbounded" else spec.memory), f"select={_select(run)}"]
    buffer += [f"{name}={value!r}" for name, value in (("candidates", spec.candidates), ("keep", spec.keep))]
    buffer += ["loss=loss_of_each_item"] * (not run.target.has_classes and spec.select != "random")
    ready = "len(buffer)" if spec.replay_first_task else "task > 0"
    excluded = ", exclude_task=task" if spec.exclude_current else ""
    drawn = spec.replay_batch if spec.replay_share == "off" else round(spec.replay_share * spec.batch)
    return [
        f"# Or in your own loop, with {spec.optimizer} at lr={spec.lr}:",
        f"# Once: buffer = replaybench.ReplayBuffer({', '.join(buffer)})",
        f"# Before each step, if {ready}: old_x, old_y = buffer.sample({drawn}, model{excluded})",
        "# After each step: buffer.add((x, y), task=task)",
    ]


def _in_a_trainer(run: Run) -> list[str]:
    spec = run.spec
    if spec.replay_share == "off":
        share, new = round(spec.replay_batch / (spec.batch + spec.replay_batch), 3), spec.batch
    else:  # The Trainer adds replayed samples to a batch, where a run makes room for them.
        share, new = spec.replay_share, max(1, round(spec.batch * (1 - spec.replay_share)))
    select = "" if spec.select == "random" or not share else f", replay_select={_select(run)}"
    return [
        "# The nearest call of the Hugging Face Trainer, which was not raced, has",
        f"# learning_rate={spec.lr} and per_device_train_batch_size={new}:",
        f"# ReplayTrainer(..., train_dataset=new, replay_dataset=old, replay_share={share:g}{select})",
    ]


def _select(run: Run) -> str:
    """A built-in strategy is quoted. A user's score is written as its function's name, with any suffixes."""
    name, *suffixes = run.spec.select.split(".py:")[-1].split(":")
    function = f"({', '.join([name, *map(repr, suffixes)])})" if suffixes else name
    return function if "select" in run.functions else repr(run.spec.select)
