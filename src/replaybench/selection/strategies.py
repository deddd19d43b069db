"""The name table: every strategy is a pool, a score and a rule."""

import inspect
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from replaybench.errors import ReplayBenchError, check_name, shown
from replaybench.selection import covering, rules, scores
from replaybench.selection.scores import Score

Select = str | Score | tuple[Any, ...]
# The random numbers that a score or a rule will ask for, from a generator, the number of candidates, how many of them
# are wanted and the width of the head's input. A step draws them before it has the model.
Noise = Callable[[np.random.Generator, int, int, Callable[[], int]], np.ndarray]


@dataclass(frozen=True)
class Recipe:
    summary: str
    score: Score | None = None
    rule: rules.Rule | None = None
    needs: str = ""  # Any of: logits, features, classes, incoming, history, host.
    defaults: str = "hard live top"
    low_is_hard: bool = False  # The score is minus the quantity that its paper defines.
    whole_buffer: bool = False
    noise: tuple[Noise, ...] = ()


def _policy(summary: str, score: Score, low_is_hard: bool = True) -> Recipe:
    return Recipe(summary, score, needs="logits", defaults="hard cached proportional", low_is_hard=low_is_hard)


def _history_policy(summary: str, score: Score) -> Recipe:
    return Recipe(summary, score, needs="history", defaults="hard proportional", low_is_hard=True)


RECIPES = {
    "random": Recipe("items at random; the baseline", rule=rules.first),
    "entropy": Recipe("items whose predicted probabilities have the highest entropy", scores.entropy, needs="logits"),
    "confidence": Recipe(
        "items whose likeliest class has the lowest probability", scores.confidence, needs="logits", low_is_hard=True
    ),
    "margin": Recipe(
        "items whose largest and smallest probabilities are closest", scores.margin, needs="logits", low_is_hard=True
    ),
    "bald": Recipe(
        "items whose prediction changes most under dropout",
        scores.bald,
        needs="logits features",
        noise=(scores.bald_noise,),
    ),
    "kmeans": Recipe(
        "a varied set: the item nearest the centre of each cluster of features",
        rule=covering.kmeans,
        needs="features",
        noise=(covering.kmeans_noise,),
    ),
    "coreset": Recipe(
        "a varied set: each item is the farthest from those chosen before it", rule=covering.coreset, needs="features"
    ),
    "mir": Recipe(
        "items whose loss would rise most after a step on the new batch", scores.interference, needs="logits incoming"
    ),
    "placebo": Recipe(
        "a control that scores the items, and then picks at random",
        rule=rules.placebo(rules.top(scores.entropy)),
        needs="logits",
    ),
    "min-logit-distance": _policy("favours items whose true class last had a logit near zero", scores.logit_distance),
    "min-confidence": _policy("favours items whose true class last had a low probability", scores.true_confidence),
    "min-margin": _policy("favours items whose true class last trailed its best rival", scores.true_margin),
    "max-loss": _policy("favours items that last had a high loss", scores.loss, low_is_hard=False),
    "max-time": _history_policy("favours items that have not been used for many steps", scores.time_since_use),
    "min-replays": _history_policy("favours items that have seldom been replayed", scores.fewest_uses),
    "loss": Recipe("items that have the highest loss now", scores.loss, needs="logits"),
    "top-two-margin": Recipe(
        "items whose two likeliest classes are closest", scores.top_two_margin, needs="logits", low_is_hard=True
    ),
    "class-balanced": Recipe(
        "a random item of each class in turn", rule=rules.class_balanced, needs="classes", whole_buffer=True
    ),
    "grasp": Recipe(
        "an item of each class in turn, with the typical ones first",
        rule=rules.grasp,
        needs="classes features history host",
        whole_buffer=True,
    ),
    "aser": Recipe(
        "items that best represent their class and lie close to the new batch, by Shapley value",
        scores.adversarial_shapley,
        needs="classes features incoming host",
    ),
    "aser-even": Recipe(
        "aser on class-balanced candidates, once the buffer is full",
        rule=rules.even_aser,
        needs="classes features incoming host",
    ),
    "mir-least": Recipe(
        "mir, with the rise taken from the item's least loss so far",
        scores.rise_over_least,
        needs="logits incoming history host",
        defaults="hard top",
    ),
}
# Yang et al. report both directions of these, so their full names always include :hard or :easy.
BOTH_WAYS = ("entropy", "confidence", "margin", "bald")
_CHOICES = (("hard", "easy"), ("live", "cached"), ("top", "proportional"), ("unbalanced", "balanced"))
SUFFIXES = tuple(suffix for choice in _CHOICES for suffix in choice)


@dataclass(frozen=True)
class Strategy:
    name: str
    rule: rules.Rule
    needs: frozenset[str]
    cached_score: Score | None = None
    whole_buffer: bool = False  # It draws from every item by default, and does not need them shuffled.
    balanced: bool = False
    samples: bool = False  # Its choice is a random draw, so it can be repeated with replacement.
    noise: tuple[Noise, ...] = ()
    score: Score | None = None  # Kept so that a user's score with state can be saved.

    @property
    def is_blind(self) -> bool:
        """Whether its choice ignores the model's weights, so that it can be made before the step."""
        return not self.needs & {"logits", "features", "anything"}

    @property
    def needs_host(self) -> bool:
        """Whether it needs the model and the whole buffer at once, so the graph engine cannot plan its draws."""
        return not self.is_blind and ("host" in self.needs or self.balanced)

    @property
    def is_control(self) -> bool:
        return is_control(self.name)

    def controlled(self, control: str) -> "Strategy":
        if control == "class-matched":
            return replace(self, rule=rules.class_matched(self.rule), needs=self.needs | {"classes", "host"})
        return replace(self, rule=rules.placebo(self.rule), whole_buffer=False)


def is_control(select: object) -> bool:
    return isinstance(select, str) and select.partition(":")[0] in ("random", "placebo")


def name_of_users_part(function: object, taken: Container[str]) -> str:
    """The name of a user's function, with a prefix if a built-in part has the same name."""
    name = getattr(function, "__name__", type(function).__name__)
    return f"own-{name}" if name in taken else name


def parse(select: Select) -> Strategy:
    """From `name:suffix:...`, a score function, or a tuple of either and suffixes."""
    head, *suffixes = select if isinstance(select, tuple) and select else (select,)
    if isinstance(head, str):
        name, *more = head.split(":")
        check_name("strategy", name, RECIPES)
        return _compose(name, RECIPES[name], [*more, *suffixes])
    check_signature(head, "select must be a strategy's name or a score function")
    recipe = Recipe("the user's own score", head, needs="anything host")
    return _compose(name_of_users_part(head, RECIPES), recipe, suffixes)


def _compose(name: str, recipe: Recipe, suffixes: Iterable[str]) -> Strategy:
    defaults = {"unbalanced", *(recipe.defaults.split() if recipe.score else ())}
    chosen = _with_suffixes(name, defaults, list(suffixes))
    shown = chosen - defaults | ({"hard"} & chosen if name in BOTH_WAYS else set())
    full_name = ":".join([name, *(suffix for suffix in SUFFIXES if suffix in shown)])
    needs, balanced = frozenset(recipe.needs.split()), "balanced" in chosen
    if recipe.score is None:
        assert recipe.rule is not None
        samples = not needs - {"logits"}
        return Strategy(full_name, recipe.rule, needs, None, recipe.whole_buffer, balanced, samples, recipe.noise)
    cached, in_proportion = "cached" in chosen, "proportional" in chosen
    score: Score = (lambda pool, view, rng: pool.scores) if cached else recipe.score
    sign = 1 if "hard" in chosen else -1
    inverse = recipe.low_is_hard == (sign == 1)
    rule = rules.proportional(score, sign, inverse) if in_proportion else rules.top(score, sign)
    needs |= {"history"} if cached else set()
    whole_buffer = in_proportion and (cached or needs == {"history"})
    needs |= {"host"} if cached and needs & {"features", "incoming"} else set()
    noise = (() if cached else recipe.noise) + (rules.proportional_noise,) * in_proportion
    cached_score = recipe.score if cached else None
    return Strategy(full_name, rule, needs, cached_score, whole_buffer, balanced, in_proportion, noise, recipe.score)


def _with_suffixes(name: str, defaults: set[str], suffixes: list[str]) -> set[str]:
    chosen = set(defaults)
    for suffix in suffixes:
        check_name(f"suffix of {name}", suffix, SUFFIXES)
    for suffix in suffixes:
        choice = next(set(choice) for choice in _CHOICES if suffix in choice)
        if not choice & defaults:
            raise ReplayBenchError(f"{name} has no :{suffix} form")
        if choice <= set(suffixes):
            raise ReplayBenchError(f"{name} cannot be both {' and '.join(sorted(choice))}")
        chosen = chosen - choice | {suffix}
    return chosen


def check_signature(score: Any, wanted: str) -> None:
    if not callable(score):
        raise ReplayBenchError(f"{wanted}, not {shown(score)}")
    if not takes(score, 3):
        name = getattr(score, "__name__", type(score).__name__)
        raise ReplayBenchError(f"{name} must take three arguments: (pool, view, rng)")


def takes(function: Any, arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except (TypeError, ValueError):
        return False
    return True


def split_suffixes(select: str) -> tuple[str, list[str]]:
    """For names that hold colons themselves, such as `my_file.py:my_score:easy`."""
    parts = select.split(":")
    kept = len(parts)
    while kept > 1 and parts[kept - 1] in SUFFIXES and not parts[kept - 2].endswith(".py"):
        kept -= 1
    return ":".join(parts[:kept]), parts[kept:]
