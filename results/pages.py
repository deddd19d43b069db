"""Which table stands where. A page marks each place as `<!-- table NAME -->` ... `<!-- end -->`."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from replaybench.analysis.measures import METRICS
from replaybench.analysis.packs import read_pack
from replaybench.analysis.summary import SectionSummary
from replaybench.analysis.text import change, level, percent
from replaybench.selection.strategies import BOTH_WAYS
from results import tables
from results.fine_tuning import shown as fine_tuning
from results.prose import with_todays_figures
from results.tables import arm, beside_paper, section

ROOT = tables.HERE.parent
PAGES = [
    ROOT / "README.md",
    ROOT / "docs" / "results.md",
    ROOT / "docs" / "raven.md",
    ROOT / "docs" / "recommend.md",
    ROOT / "docs" / "fine-tuning.md",
    ROOT / "docs" / "performance.md",
    ROOT / "docs" / "protocols.md",
    ROOT / "docs" / "tutorials" / "fine-tuning.md",
]
_PLACE = re.compile(r"^(<!-- table (\S+) -->\n).*?^(<!-- end -->)", re.DOTALL | re.MULTILINE)
_HARD_AND_EASY = [(f"{score}:hard", f"{score}:easy") for score in BOTH_WAYS]


def rebuilt(page: Path) -> str:
    text = with_todays_figures(page.read_text(encoding="utf-8"))
    return _PLACE.sub(lambda place: f"{place[1]}{TABLES[place[2]]()}\n{place[3]}", text)


def _study(name: str, more: Sequence[str] = (), first: str = "Strategy", paper: str = "") -> str:
    """A table for each section. `paper` names the data set whose published figures stand beside ours."""
    summaries = _sections_beside_paper(name, paper) if paper else tables.sections(name)
    shown = (tables.results(each, more, each.title if summaries[1:] else first) for each in summaries)
    return "\n\n".join([tables.command(name), *shown])


def _pairs(summary: SectionSummary, *pairs: tuple[str, str], metric: str = "forgetting") -> str:
    return tables.contrasts([(arm(summary, first), arm(summary, second)) for first, second in pairs], metric)


def _headline() -> str:
    mnist = section("mnist-headline")
    shown = {f"`{label}`": arm(mnist, label) for label in ("random", "entropy:hard", "mir", "kmeans", "entropy:easy")}
    shown["[`--preset best`](docs/recommend.md#the-best-preset)"] = arm(section("best", 1), "preset best")
    rows = []
    for name, measured in shown.items():
        accuracy, flops = percent(measured.estimates["accuracy"]), tables.flops_over(measured, arm(mnist, "random"))
        rows.append([name, accuracy, tables.difference(measured), tables.verdict(measured), flops])
    return tables.grid(
        ["Replay", "Accuracy %", "Points above random, paired", "Verdict", "FLOPs, times random's"], rows
    )


def _best() -> str:
    gains = [
        _pairs(section("best", number), ("preset best", simpler), metric="accuracy")
        for number, simpler in enumerate(("with SGD", "without warps"))
    ]
    return "\n\n".join([_study("best"), *gains])


def _sections_beside_paper(name: str, data: str) -> list[SectionSummary]:
    return [beside_paper(each, data) for each in tables.sections(name)]


def _levels(name: str, data: str) -> str:
    shown = tables.levels(_sections_beside_paper(name, data), [*tables.USUAL, "steady_accuracy"])
    return f"{tables.command(name)}\n\n{shown}"


def _questions(name: str, data: str, *metrics: str) -> str:
    asked = [each for each in _sections_beside_paper(name, data) if each.metric.name in metrics]
    return tables.questions((each, tables.papers_differences(each)) for each in asked)


def _cifar10_pairs() -> str:
    pairs = [("entropy:easy, updating batch norm", "placebo, updating batch norm")]
    pairs += [(label, "random") for label in ("kmeans", "coreset")]
    arms = tables.arms_in(tables.sections("cifar10-paper"))
    return tables.contrasts([(arms[first], arms[second]) for first, second in pairs], "steady_accuracy")


def _rel_base() -> str:
    offline, streaming = _sections_beside_paper("raven-rel-base", "raven")
    metrics = [*tables.USUAL, "backward_transfer", "forward_transfer"]
    shown = tables.levels([offline], ["accuracy"]), tables.levels([streaming], metrics)
    answers = tables.questions([(streaming, tables.papers_differences(streaming))])
    return "\n\n".join([tables.command("raven-rel-base"), *shown, answers])


def _raven_transfer(metric: str) -> str:
    return _pairs(section("raven-forgetting"), *(("random", rival) for rival in tables.WITHOUT_REPLAY), metric=metric)


def _raven_claims() -> str:
    # Each claimed winner leading by one point, as the study file says.
    leads = [{"min-replays": 0.01}, {"ewc": -0.01, "distillation": -0.01}]
    answers = tables.questions(zip(tables.sections("raven-claims"), leads, strict=True), "Claimed")
    return f"{tables.command('raven-claims')}\n\n{answers}"


def _bf16() -> str:
    rows = []
    for summary in (section("bf16", number) for number in range(3)):
        low, full = arm(summary, "bf16"), arm(summary, "float32")
        levels = [percent(each.estimates["accuracy"]) for each in (full, low)]
        rows.append([summary.title, str(len(low.finished)), *levels, tables.difference(low), tables.verdict(low)])
    header = ["Stream", "Seeds", "Accuracy %, float32", "bf16", "Steady accuracy, bf16 minus float32", "Verdict"]
    return tables.grid(header, rows)


def _published() -> str:
    streams: dict[str, list[list[str]]] = {}
    for summary in tables.sections("published"):
        stream, has_aim = summary.title.partition(")")[0] + ")", summary.title.endswith("with an aim")
        for each in summary.arms:
            streams.setdefault(stream, []).append([each.label, *tables.beside_published(each.paper, each, has_aim)])
    rows = [[stream * (not at), *row] for stream, of_stream in streams.items() for at, row in enumerate(of_stream)]
    return tables.grid(["Stream (paper)", "Method, buffer", "Published %", "Ours %", "Seeds", "Gap", "Aim"], rows)


def _language() -> str:
    summary = section("language")
    metric, rows = summary.metric, []
    for each in sorted(summary.arms, key=lambda each: each.runs[0]["spec"]["replay_share"]):
        levels = (level(each.estimates[name], METRICS["loss"]) for name in (metric.name, "new_loss"))
        difference = change(each.comparison.difference, METRICS["loss"]) if each.comparison else ""
        rows.append([f"`{each.label}`", *levels, difference, tables.verdict(each)])
    header = ["Arm", "Rise in old loss", "New loss", "Difference in the rise", "Verdict"]
    plan = read_pack(tables.pack_of("language")).plan
    assert plan is not None
    return f"```sh\n{plan.command}\n```\n\n{tables.grid(header, rows)}"


TABLES: dict[str, Callable[[], str]] = {
    "headline": _headline,
    "mnist": lambda: _study("mnist-strategies", paper="mnist"),
    "mnist-pairs": lambda: _pairs(section("mnist-strategies"), *_HARD_AND_EASY, ("mir", "entropy:hard")),
    "mnist-controls": lambda: tables.controls(section("mnist-strategies")),
    "mnist-headline": lambda: _study("mnist-headline"),
    "mnist-steady": lambda: _study("mnist-steady"),
    "generators": lambda: _study("mnist-generators", first="Generator"),
    "generative": lambda: _study("mnist-generative", first="Learner", paper="mnist"),
    "progressive": lambda: _study("progressive", first="Learner"),
    "cifar10": lambda: _levels("cifar10-paper", "cifar10"),
    "cifar10-accuracy": lambda: _questions("cifar10-paper", "cifar10", "steady_accuracy"),
    "cifar10-forgetting": lambda: _questions("cifar10-paper", "cifar10", "forgetting"),
    "cifar10-pairs": _cifar10_pairs,
    "miniimagenet": lambda: _levels("miniimagenet", "miniimagenet"),
    "miniimagenet-questions": lambda: _questions("miniimagenet", "miniimagenet", "steady_accuracy", "forgetting"),
    "many-classes": lambda: _study("many-classes"),
    "orders": lambda: _study("orders"),
    "raven-rel-base": _rel_base,
    "raven-learners": lambda: _study("raven-forgetting", ["omega"], paper="raven"),
    "raven-transfer": lambda: "\n\n".join(map(_raven_transfer, ("backward_transfer", "forward_transfer"))),
    "raven-policies": lambda: _study("raven-policies", first="Policy", paper="raven"),
    "raven-reduced": lambda: _study("raven-reduced", first="Learner"),
    "raven-claims": _raven_claims,
    "raven-networks": lambda: _study("raven-networks", first="Network"),
    "best": _best,
    "mnist-ablation": lambda: _study("mnist-ablation", first="Recipe"),
    "cifar10-ablation": lambda: _study("cifar10-ablation", first="Recipe"),
    "tuning": lambda: "\n\n".join(map(fine_tuning.table, fine_tuning.TITLES)),
    "published": _published,
    "bf16": _bf16,
    "frozen": lambda: _study("frozen"),
    "fine-tuned": lambda: _study("fine-tuned"),
    "language": _language,
    "streams": lambda: _study("streams"),
    "authors": lambda: _study("authors", first="Method"),
}
