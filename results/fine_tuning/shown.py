"""The study's tables and its picture, from the packs."""

from matplotlib.figure import Figure

from replaybench.analysis.drawing import MUTED, add_axes, blank_figure
from replaybench.analysis.statistics import Estimate, paired_difference
from replaybench.analysis.summary import ArmSummary
from replaybench.analysis.text import percent
from replaybench.analysis.verdicts import decide
from results import tables

TITLES = {"banking77": "Banking77 as chats", "gsm8k": "GSM8K as chats", "base": "Banking77 on a base model"}
_COLOURS = ("#0072b2", "#d55e00", "#e69f00", "#cc79a7", "#009e73", MUTED, "#8c3b00")


def table(task: str) -> str:
    """Each column is one family of paired tests against self-replay, which is the first arm."""
    arms = _arms(task)
    plain_seconds = tables.arm(tables.section(f"tuning-{task}"), "plain").estimates["seconds"].mean
    columns = {
        TITLES[task]: [arm.label for arm in arms],
        "Rate": [f"{arm.runs[0]['spec']['rate']:g}" for arm in arms],
        "Changed in kind, %": _judged(arms, "changed", [percent(arm.estimates["changed"]) for arm in arms]),
        "KL": _judged(arms, "kl", [_level(arm.estimates["kl"]) for arm in arms]),
        "New loss": _judged(arms, "new_loss", [_level(arm.estimates["new_loss"]) for arm in arms]),
        "Time": [f"{arm.estimates['seconds'].mean / plain_seconds:.2f}" for arm in arms],
    }
    return tables.grid(list(columns), zip(*columns.values(), strict=True))


def figure() -> Figure:
    drawn = blank_figure(3.7)
    for column, (task, title) in enumerate(TITLES.items()):
        axes = add_axes(drawn, 0.65 + 2.85 * column, 1.0, 2.4, 2.35)
        for arm, colour in zip(_arms(task), _COLOURS, strict=False):
            seeds = list(arm.finished)
            changed = [100 * share for share in arm.values("changed", seeds)]
            axes.scatter(arm.values("new_loss", seeds), changed, s=22, color=colour, alpha=0.8, lw=0, label=arm.label)
        axes.set(title=title, xlabel="Loss on the new task", ylim=(-4, 104))
        axes.grid()
    drawn.axes[0].set_ylabel("Unrelated answers changed in kind, %")
    drawn.legend(*drawn.axes[-1].get_legend_handles_labels(), loc="lower center", ncols=7, handletextpad=0.1)
    return drawn


def _arms(task: str) -> list[ArmSummary]:
    return tables.section(f"tuning-{task}").arms


def _level(value: Estimate) -> str:
    return f"{value.mean:.3f} ± {value.margin:.3f}"


def _judged(arms: list[ArmSummary], metric: str, levels: list[str]) -> list[str]:
    ours, *rivals = arms
    seeds = list(ours.finished)
    gains = [paired_difference(ours.values(metric, seeds), rival.values(metric, seeds)) for rival in rivals]
    outcomes = [verdict.outcome for verdict in decide(gains, within=0)]
    return [levels[0], *(f"{level}, {outcome}" for level, outcome in zip(levels[1:], outcomes, strict=True))]
