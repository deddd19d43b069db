"""Printing a recommendation."""

import textwrap

from replaybench.analysis.statistics import estimate
from replaybench.analysis.text import percent, points, printable
from replaybench.cli.terminal import duration, show_table
from replaybench.experiments.race import FEWEST_SEEDS, Contender
from replaybench.experiments.recommendation import Advice
from replaybench.training.run import Run


def show_advice(advice: Advice) -> None:
    rule, baseline = advice.rule, advice.baseline
    _say(printable(advice.profile))
    _say(f"The paper's rule (Yang, Feng and Chan, section 4.6) says {rule.choice}: {rule.reason}.")
    if baseline is None:
        _say("This is the paper's rule alone: nothing was measured on your data. Give a --budget to test it.")
    elif len(baseline.results) < FEWEST_SEEDS:
        _say(
            "The budget ran out before the race could decide anything, so this is the paper's rule alone. "
            "Repeat the command with a larger --budget."
        )
    else:
        header = ["Contender", "lr", "Seeds", "Validation %", "Over random", "Time", ""]
        show_table(header, [_row(own, baseline) for own in (baseline, *advice.rivals)], [False, *[True] * 5, False])
        print()
        _say(" ".join([_verdict(advice, baseline), *advice.notes]))
    print(python_lines(advice.run, advice.settings))


def python_lines(run: Run, given: dict[str, object]) -> str:
    spec = run.spec
    chosen = {"preset": spec.preset} if spec.preset else {"select": spec.select}
    typed = {name: run.settings[name] for name in given} | chosen | {"lr": spec.lr}
    buffer = [repr(None if spec.memory == "unbounded" else spec.memory), f"select={spec.select!r}"]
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
    if spec.preset:
        lines.append("# The preset's other parts are in replaybench.parts; examples/best_recipe.py puts them together.")
    return "\n".join(lines)


def _verdict(advice: Advice, baseline: Contender) -> str:
    if advice.winner is None:
        return f"Nothing beat random replay on validation data in {len(baseline.results)} seeds, so use random."
    winner, p = advice.winner
    times = {name: winner.mean_cost(name) / baseline.mean_cost(name) for name in ("train_s", "flops")}
    return (
        f"Use {winner.label}. It beat random by {points(winner.minus(baseline)).removeprefix('+')} points on "
        f"validation data ({len(winner.results)} seeds, Holm p = {p:.2g}), "
        f"for {times['train_s']:.1f} times its time and {times['flops']:.1f} times its FLOPs."
    )


def _row(contender: Contender, baseline: Contender) -> list[str]:
    diverged = sum(result["status"] == "diverged" for result in contender.results)
    remarks = [contender.dropped and f"dropped: {contender.dropped}", diverged and f"{diverged} diverged, counted as 0"]
    return [
        contender.label,
        f"{contender.run.spec.lr:g}",
        str(len(contender.results)),
        percent(estimate(contender.accuracies())),
        "-" if contender is baseline else points(contender.minus(baseline)),
        duration(contender.mean_cost("train_s")),
        "; ".join(remark for remark in remarks if remark),
    ]


def _say(text: str) -> None:
    print(textwrap.fill(text, 100, break_on_hyphens=False) + "\n")
