"""The table of targets. A new one is a file with a subclass of `Target`, and a line here."""

from replaybench.targets.base import Target
from replaybench.targets.built_in import Classification, MultiLabel, NextToken, Regression

CLASSIFICATION = Classification()
TARGETS: dict[str, Target] = {
    "class": CLASSIFICATION,
    "regression": Regression(),
    "multi-label": MultiLabel(),
    "next-token": NextToken(),
}
