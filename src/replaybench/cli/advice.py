"""Printing a recommendation."""

from replaybench.cli.terminal import say
from replaybench.experiments.recommendation import Advice
from replaybench.training.run import Run


def show_advice(advice: Advice) -> None:
    print()
    opening = f"Use {advice.choice}." if advice.is_decided else f"Undecided. For now, start from {advice.choice}."
    say(f"{opening} {advice.reason}")
    print(f"\n{python_lines(advice)}")


def python_lines(advice: Advice) -> str:
    run, spec = advice.run, advice.run.spec
    typed = {name: run.settings[name] for name in [*advice.settings, "lr"] if run.settings.get(name) is not None}
    lines = [
        "import replaybench",
        "",
        f"result = replaybench.run({', '.join(f'{name}={value!r}' for name, value in typed.items())})",
    ]
    if run.parts.method.replays:
        lines += ["", *(_in_a_trainer(run) if run.family.is_pretrained else _in_a_loop(run))]
    if spec.average:
        lines.append(f"# Before training: averaged = replaybench.parts.AveragedWeights(model, {spec.average:.2g})")
        lines.append("# Call averaged.update() after each step, and predict with averaged.model.")
    if spec.preset:
        lines.append("# The preset's other parts are in replaybench.parts. For a loop with them, see")
        lines.append("# examples/best_recipe.py in replaybench's repository.")
    return "\n".join(lines)


def _in_a_loop(run: Run) -> list[str]:
    spec = run.spec
    buffer = [repr(None if spec.memory == "unbounded" else spec.memory), f"select={_select(run)}"]
    buffer += [f"{name}={value!r}" for name, value in (("candidates", spec.candidates), ("keep", spec.keep))]
    buffer += ["loss=loss_of_each_item"] * (not run.target.has_classes and spec.select != "random")
    ready = "len(buffer)" if spec.replay_first_task else "task > 0"
    excluded = ", exclude_task=task" if spec.exclude_current else ""
    count = spec.replay_batch if spec.replay_share == "off" else round(spec.replay_share * spec.batch)
    return [
        f"# In your own loop, with {spec.optimizer} at lr={spec.lr}:",
        f"buffer = replaybench.ReplayBuffer({', '.join(buffer)})",
        f"# Before each step, if {ready}: old_x, old_y = buffer.sample({count}, model{excluded})",
        "# After each step: buffer.add((x, y), task=task)",
    ]


def _in_a_trainer(run: Run) -> list[str]:
    spec = run.spec
    if spec.replay_share == "off":
        share, new = round(spec.replay_batch / (spec.batch + spec.replay_batch), 3), spec.batch
    else:  # The Trainer adds replayed samples to a batch, where a run makes room for them.
        share, new = spec.replay_share, max(1, round(spec.batch * (1 - spec.replay_share)))
    select = "" if spec.select == "random" or not share else f" replay_select={_select(run)},"
    return [
        f"# With the Hugging Face Trainer, at learning_rate={spec.lr} and per_device_train_batch_size={new}:",
        "from replaybench.integrations.transformers import ReplayTrainer",
        "",
        "trainer = ReplayTrainer(",
        "    model=model, args=args, train_dataset=new, data_collator=collator,",
        f"    replay_dataset=old, replay_share={share:g},{select}",
        ")",
        *[f"# The strategy chose among {spec.candidates} candidates here; the Trainer may score more."] * bool(select),
    ]


def _select(run: Run) -> str:
    """A built-in strategy is quoted. A user's score is written as its function's name, with any suffixes."""
    name, *suffixes = run.spec.select.split(".py:")[-1].split(":")
    function = f"({', '.join([name, *map(repr, suffixes)])})" if suffixes else name
    return function if "select" in run.functions else repr(run.spec.select)
