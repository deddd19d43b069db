"""Printing a recommendation."""

from replaybench.cli.terminal import say
from replaybench.experiments.recommendation import Advice


def show_advice(advice: Advice) -> None:
    print()
    say(f"Use {advice.choice}{', and test averaged weights' * advice.averages}. {advice.reason}")
    print(f"\n{python_lines(advice)}")


def python_lines(advice: Advice) -> str:
    run, spec = advice.run, advice.run.spec
    typed = {name: run.settings[name] for name in advice.settings} | {"lr": spec.lr}
    name, *suffixes = spec.select.split(".py:")[-1].split(":")
    # The buffer takes a user's score as the function itself.
    own = f"({', '.join([name, *map(repr, suffixes)])})" if suffixes else name
    select = own if "select" in run.functions else repr(spec.select)
    buffer = [repr(None if spec.memory == "unbounded" else spec.memory), f"select={select}"]
    buffer += [f"{name}={value!r}" for name, value in (("candidates", spec.candidates), ("keep", spec.keep))]
    ready = "len(buffer)" if spec.replay_first_task else "task > 0"
    excluded = ", exclude_task=task" if spec.exclude_current else ""
    lines = [
        "import replaybench",
        "",
        f"result = replaybench.run({', '.join(f'{name}={value!r}' for name, value in typed.items())})",
        "",
        f"# In your own loop, with {spec.optimizer} at lr={spec.lr}:",
        f"buffer = replaybench.ReplayBuffer({', '.join(buffer)})",
        f"# Before each step, if {ready}: old_x, old_y = buffer.sample({spec.replay_batch}, model{excluded})",
        "# After each step: buffer.add((x, y), task=task)",
    ]
    if advice.averages:
        lines.append("# Test the model of a replaybench.parts.AveragedWeights, as the result's steady_accuracy does.")
    if spec.preset:
        lines.append("# The preset's other parts are in replaybench.parts; examples/best_recipe.py puts them together.")
    return "\n".join(lines)
