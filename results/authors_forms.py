"""The table of where our methods differ from their authors', with what each difference is worth."""

from replaybench import metrics
from replaybench.analysis.arms import shared_seeds
from replaybench.analysis.statistics import estimate, paired_difference
from replaybench.analysis.summary import ArmSummary
from replaybench.analysis.text import points
from results import tables

# By section of the study: the name of our form, what it does, and what each other arm does.
_FORMS = [
    (
        "ER-ACE",
        "`er-ace`: unseen classes are in neither softmax",
        {
            "published": "`er-ace-published`: they are in both; a cosine head",
            "masks": "Those masks alone (`er-ace-unseen`)",
        },
    ),
    (
        "MIR",
        "`mir`: subtracts the current loss; 50 candidates",
        {
            "published": "`mir-published`: on MNIST, subtracts the least loss so far; scoring moves batch norm; "
            "on MiniImageNet, 25 candidates and 3 updates"
        },
    ),
    (
        "DER++",
        "`der++`: earlier tasks only, from task 2",
        {"published": "`der++-published`: the whole buffer, from the first step"},
    ),
    (
        "ASER",
        "`aser`: 50 uniform candidates of earlier tasks, always scored",
        {
            "published": "`aser-published`: random until the buffer is full; then 9 candidates a class "
            "(2 with over ten classes); the whole buffer; one mean over both batches",
            "candidates": "50 even candidates, and random until full, alone (`aser-even`)",
        },
    ),
    (
        "SCR",
        "`scr`: earlier tasks only; a linear head; shifts",
        {
            "published": "`scr-published`: the whole buffer; an MLP head; `distort`; a `review` at 0.1",
            "pool": "The whole buffer, from the first step, alone",
        },
    ),
    (
        "GDumb",
        "`gdumb`: 20 plain passes",
        {
            "published": "`gdumb-published`: momentum, cosine restarts, shifts of 4 pixels; on MNIST, 128 passes",
            "cutmix": "On other images, 256 passes and CutMix",
        },
    ),
]


def table() -> str:
    rows = []
    for number, (title, of_ours, others) in enumerate(_FORMS):
        section = tables.section("authors", number)
        assert section.title == title
        ours = tables.arm(section, "ours")
        for label, words in others.items():
            theirs = tables.arm(section, label)
            figures = _figures(ours, theirs) if theirs.finished else ["not run", "", "", ""]
            rows.append([of_ours if label == "published" else "", words, *figures])
    header = ["Ours", "The authors'", "Seeds", "Ours, %", "Theirs minus ours", "FLOPs, times ours"]
    return f"{tables.command('authors')}\n\n{tables.grid(header, [*rows, _omega()])}"


def _figures(ours: ArmSummary, theirs: ArmSummary) -> list[str]:
    seeds = shared_seeds(ours, theirs)
    level = f"{100 * estimate(ours.values('accuracy', seeds)).mean:.1f}"
    return [str(len(seeds)), level, tables.difference(theirs), tables.flops_over(theirs, ours)]


def _omega() -> list[str]:
    random = tables.arm(tables.section("raven-forgetting"), "random")
    ours, theirs = [], []
    for seed, run in random.finished.items():
        offline = [sum(row) / len(row) for row in random.offline[seed]["accuracy_matrix"]]
        ours.append(run["metrics"]["omega"])
        theirs.append(metrics.omega(run["accuracy_matrix"], offline, from_base=True))
    return [
        "Omega: the first offline figure is a separately trained model's",
        "`metrics.omega(..., from_base=True)`: it is the base model's. Random replay in `raven-forgetting`",
        str(len(ours)),
        f"{100 * estimate(ours).mean:.1f}",
        points(paired_difference(theirs, ours)),
        "",
    ]
