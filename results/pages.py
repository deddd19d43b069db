"""Which table stands where. A page marks each place as `<!-- table NAME -->` ... `<!-- end -->`."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from replaybench.analysis.measures import METRICS, RENAMED_IN_FORMAT_3
from replaybench.analysis.packs import read_pack
from replaybench.analysis.summary import SectionSummary
from replaybench.analysis.text import change, level, percent, points
from replaybench.experiments.study_file import named_studies, read_study
from replaybench.selection.strategies import BOTH_WAYS
from results import tables
from results.fine_tuning import shown as fine_tuning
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
]
_PLACE = re.compile(r"^(<!-- table (\S+) -->\n).*?^(<!-- end -->)", re.DOTALL | re.MULTILINE)
_HARD_AND_EASY = [(f"{score}:hard", f"{score}:easy") for score in BOTH_WAYS]


def rebuilt(page: Path) -> str:
    return _PLACE.sub(lambda place: f"{place[1]}{TABLES[place[2]]()}\n{place[3]}", page.read_text(encoding="utf-8"))


def _study(name: str, metrics: Sequence[str] = tables.USUAL, first: str = "Strategy", paper: str = "") -> str:
    """`paper` names the data set whose published figures stand beside ours."""
    summary = beside_paper(section(name), paper) if paper else section(name)
    return f"{tables.command(name)}\n\n{tables.results(summary, metrics, first)}"


def _pairs(summary: SectionSummary, *pairs: tuple[str, str]) -> str:
    return tables.contrasts([(arm(summary, first), arm(summary, second)) for first, second in pairs], "forgetting")


def _headline() -> str:
    mnist = section("mnist-headline")
    shown = {f"`{label}`": arm(mnist, label) for label in ("random", "entropy:hard", "mir", "kmeans", "entropy:easy")}
    shown["[`--preset best`](docs/recommend.md#the-best-preset)"] = arm(section("mnist-best"), "preset best")
    rows = []
    for name, measured in shown.items():
        accuracy, flops = percent(measured.estimates["accuracy"]), tables.flops_over(measured, arm(mnist, "random"))
        rows.append([name, accuracy, tables.difference(measured), tables.verdict(measured), flops])
    return tables.grid(
        ["Replay", "Accuracy %", "Points above random, paired", "Verdict", "FLOPs, times random's"], rows
    )


def _best() -> str:
    rows = []
    for name, pack in (("MNIST", "mnist-best"), ("CIFAR-10", "cifar10-best")):
        best, random = (arm(section(pack), label) for label in ("preset best", "random"))
        accuracies = (percent(measured.estimates["accuracy"]) for measured in (best, random))
        gain = points(tables.paired(best, random))
        rows.append([name, str(len(best.finished)), *accuracies, gain, tables.flops_over(best, random)])
    return tables.grid(["Stream", "Seeds", "`--preset best`", "Random replay", "Difference", "FLOPs"], rows)


def _cifar10(name: str, whole_stream: bool) -> str:
    """Runs of earlier releases have no steady accuracy, so the questions that were asked on it have no answer."""
    asked = [beside_paper(each, "cifar10") for each in tables.sections(name)]
    shown = asked if whole_stream else tables.sections(name)
    has_steady = any(each.metric.name == "steady_accuracy" for each in asked)
    levels = tables.levels(shown, ("accuracy", *["steady_accuracy"] * has_steady, "forgetting"))
    answered = [each for each in asked if each.metric.name not in RENAMED_IN_FORMAT_3.values() and each.differences]
    answers = [tables.questions((each, tables.papers_differences(each)) for each in answered)] * bool(answered)
    return "\n\n".join([tables.command(name), levels, *answers])


def _cifar10_final() -> str:
    scores = section("cifar10", 1)
    pairs = [(each, arm(scores, "random")) for each in scores.arms if each.comparison and each.runs]
    return tables.contrasts(pairs, "accuracy")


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
    """Every row of the study, whether or not the pack has its runs."""
    packed = tables.sections("published") if tables.pack_of("published").exists() else []
    measured = {(summary.title, each.label): each for summary in packed for each in summary.arms}
    streams: dict[str, list[list[str]]] = {}
    for table in read_study(named_studies()["published"]).section:
        stream, has_aim = table.title.partition(")")[0] + ")", table.title.endswith("with an aim")
        for label, figures in table.paper.items():
            cells = tables.beside_published(figures, measured.get((table.title, label)), has_aim)
            streams.setdefault(stream, []).append([label, *cells])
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


def _briefly(name: str, more: Sequence[str] = ()) -> str:
    return "\n\n".join(tables.brief(summary, more) for summary in tables.sections(name))


TABLES: dict[str, Callable[[], str]] = {
    "headline": _headline,
    "mnist": lambda: _study("mnist-strategies", paper="mnist"),
    "mnist-pairs": lambda: _pairs(section("mnist-strategies"), *_HARD_AND_EASY, ("mir", "entropy:hard")),
    "mnist-controls": lambda: tables.controls(section("mnist-strategies")),
    "generators": lambda: _study("mnist-generators", ["accuracy"], "Generator"),
    "progressive": lambda: _study("progressive", first="Learner"),
    "cifar10": lambda: _cifar10("cifar10", whole_stream=True),
    "cifar10-claims": lambda: _cifar10("cifar10-claims", whole_stream=False),
    "cifar10-paper": lambda: _cifar10("cifar10-paper", whole_stream=True),
    "cifar10-repeat": lambda: _cifar10("cifar10-repeat", whole_stream=False),
    "cifar10-final": _cifar10_final,
    "miniimagenet": lambda: _study("miniimagenet", paper="miniimagenet"),
    "many-classes": lambda: _briefly("many-classes", ["forgetting"]),
    "orders": lambda: _briefly("orders", ["forgetting"]),
    "raven-learners": lambda: _study("raven-forgetting", ["accuracy", "omega"], "Learner", "raven"),
    "raven-policies": lambda: _study("raven-policies", ["accuracy"], "Policy", "raven"),
    "raven-claims": _raven_claims,
    "raven-networks": lambda: _study("raven-networks", ["accuracy"], "Network"),
    "best": _best,
    "tuning": lambda: "\n\n".join(map(fine_tuning.table, fine_tuning.TITLES)),
    "published": _published,
    "bf16": _bf16,
    "frozen": lambda: _briefly("frozen"),
    "fine-tuned": lambda: _briefly("fine-tuned", ["accuracy"]),
    "language": _language,
    "streams": lambda: _briefly("streams"),
    "authors": lambda: _study("authors", ["accuracy", "steady_accuracy"], "Method"),
}
