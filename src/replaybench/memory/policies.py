"""Storage policies: for each new item, the slot that it takes, or DROP.

Free slots are filled in order, and when two items of a batch get one slot the later one stays.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import normalize

from replaybench.errors import Diverged, check_name
from replaybench.memory import samples
from replaybench.memory.padding import NO_PADDING, Padding
from replaybench.selection import scores
from replaybench.selection.pool import Items, Pool
from replaybench.selection.scores import Score
from replaybench.selection.strategies import check_signature, name_of_users_part
from replaybench.selection.view import ModelView

DROP = -1


@dataclass
class Arrival:
    """A new batch, and the buffer as it is before the batch is stored."""

    new: Pool
    size: int
    capacity: int
    stored: Callable[[], Pool]
    notes: dict[int, list[int]]  # Whatever the policy remembers about each class. It is saved with the buffer.
    view: ModelView
    rng: Generator
    padding: Padding = NO_PADDING


def reservoir(arrival: Arrival) -> np.ndarray:
    """Every item of the stream is equally likely to be held."""
    if arrival.notes:
        return _reservoir_after_removals(arrival)
    positions = arrival.new.ids
    slots = np.where(positions < arrival.capacity, positions, arrival.rng.integers(0, positions + 1))
    return np.where(slots < arrival.capacity, slots, DROP)


def note_removals(notes: dict[int, list[int]], held: int, not_held: int) -> None:
    """Counts removals for the reservoir. `held` of the removed items were in the buffer, and `not_held` were not.

    `notes[0]` holds three counts: those two, less the removals that new items have since replaced, and the total.
    """
    notes[0] = np.add(notes.get(0, 0), [held, not_held, held + not_held]).tolist()


def _reservoir_after_removals(arrival: Arrival) -> np.ndarray:
    """Random pairing (Gemulla, Lehner and Haas): a new item takes a removed one's place, in the buffer or out of it."""
    held, not_held, removed = arrival.notes[0]
    size, slots = arrival.size, []
    for position in arrival.new.ids.tolist():
        if held + not_held:
            is_kept = int(arrival.rng.integers(held + not_held) < held)
            held, not_held, slot = held - is_kept, not_held - (1 - is_kept), size if is_kept else DROP
        else:
            slot = size if size < arrival.capacity else int(arrival.rng.integers(position - removed + 1))
        slots.append(slot if slot < arrival.capacity else DROP)
        size += slots[-1] == size
    arrival.notes[0] = [held, not_held, removed]
    return np.array(slots)


def class_balanced(arrival: Arrival) -> np.ndarray:
    """Chrysakis and Moens's class-balancing reservoir."""
    labels, slots = _Labels(arrival), []
    for label in arrival.new.labels.tolist():
        seen, full = arrival.notes.get(label, (0, 0))
        arrival.notes[label] = [seen + 1, full]
        if labels.size < arrival.capacity:
            slots.append(labels.put(labels.size, label))
            continue
        largest = labels.largest()
        for name in largest:
            arrival.notes[name][1] = 1
        if not arrival.notes[label][1]:
            slots.append(labels.put(arrival.rng.choice(labels.slots_of(largest)), label))
        elif arrival.rng.random() < labels.counts[label] / (seen + 1):
            slots.append(arrival.rng.choice(labels.slots_of([label])))
        else:
            slots.append(DROP)
    return np.array(slots)


def ring(arrival: Arrival) -> np.ndarray:
    """The newest items of each class. In a full buffer, a small class grows by evicting a large one's oldest item."""
    labels, slots = _Labels(arrival), []
    ids = np.concatenate([arrival.stored().ids, arrival.new.ids])
    for label, position in zip(arrival.new.labels.tolist(), arrival.new.ids, strict=True):
        slot = labels.size
        if slot == arrival.capacity:
            largest = labels.largest()
            even = labels.counts[label] >= max(1, labels.counts[largest[0]] - 1)
            rivals = labels.slots_of([label] if even else largest)
            slot = rivals[ids[rivals].argmin()]
        ids[slot] = position
        slots.append(labels.put(slot, label))
    return np.array(slots)


def herding(arrival: Arrival) -> np.ndarray:
    """Keeps the items whose mean feature is nearest their class's.

    Each class in the batch is ranked afresh, with its stored items. Other classes lose their worst-ranked items.
    """
    new, stored = arrival.new, arrival.stored()
    labels = np.concatenate([stored.labels, new.labels])
    ranks = np.concatenate([stored.column("priority"), np.zeros(len(new))])
    for label in np.unique(new.labels):
        parts = [pool[pool.labels == label] for pool in (stored, new)]
        features = normalize(torch.cat([arrival.view.features(part, final=True) for part in parts if len(part)]))
        arrival.view.refuse_non_finite()
        ranks[labels == label] = herding_ranks(features, arrival.capacity)
    stored.set_column("priority", ranks[: arrival.size])
    new.set_column("priority", ranks[arrival.size :])
    # One cut-off rank for all classes passes a small class's unused quota to the others.
    return _best_ranked_stay(ranks, arrival)


def herding_ranks(features: Tensor, picks: int) -> np.ndarray:
    points = features.numpy()
    ranks, shortfall = np.full(len(points), np.inf), np.zeros(points.shape[1])
    mean, norms = points.mean(0), (points**2).sum(1)
    for rank in range(min(picks, len(points))):
        shortfall += mean
        pick = np.where(np.isinf(ranks), norms - 2 * points @ shortfall, np.inf).argmin()
        ranks[pick] = rank
        shortfall -= points[pick]
    return ranks


def gss_greedy(arrival: Arrival, batches: int = 10, batch: int = 10) -> np.ndarray:
    """Keeps items whose gradients point away from those of the stored ones."""
    new, stored, rng = arrival.new, arrival.stored(), arrival.rng
    similarities = np.ones(len(new))  # The first batch has nothing to be compared with.
    if len(stored):
        sample = rng.choice(len(stored), min(len(stored), batches * batch), replace=False)
        cosines = arrival.view.gradient_cosines(new, stored[sample], -(-len(sample) // batch))
        similarities = np.maximum(1 + cosines.amax(1).cpu().double().numpy(), 1e-12)
        if not np.isfinite(similarities).all():
            raise Diverged("the model's gradients are NaN or infinite, so samples cannot be compared")
    new.set_column("priority", similarities)
    held, slots = stored.column("priority"), []
    for similarity in similarities:
        slot = DROP
        if len(held) < arrival.capacity:
            slot, held = len(held), np.append(held, similarity)
        elif similarity < 1:
            victim = rng.choice(len(held), p=held / held.sum())
            if rng.random() < held[victim] / (held[victim] + similarity):
                slot, held[victim] = victim, similarity
        slots.append(slot)
    return np.array(slots)


class _Labels:
    """The stored labels, kept current while a batch is placed item by item."""

    def __init__(self, arrival: Arrival) -> None:
        stored = arrival.stored().labels
        self.size = len(stored)
        self.labels = np.concatenate([stored, arrival.new.labels])
        self.counts = Counter(stored.tolist())

    def largest(self) -> list[int]:
        most = max(self.counts.values())
        return [label for label, count in self.counts.items() if count == most]

    def slots_of(self, labels: list[int]) -> np.ndarray:
        return np.flatnonzero(np.isin(self.labels[: self.size], labels))

    def put(self, slot: int, label: int) -> int:
        if slot == self.size:
            self.size += 1
        else:
            self.counts[int(self.labels[slot])] -= 1
        self.labels[slot] = label
        self.counts[label] += 1
        return slot


def highest_stay(rule: Score) -> Callable[[Arrival], np.ndarray]:
    """A user's rule scores the stored and the new items together. In a tie, the stored item stays."""

    def place(arrival: Arrival) -> np.ndarray:
        pool = _joined(arrival.stored(), arrival.new, arrival.padding)
        ranks = -scores.evaluate(rule, pool, arrival.view, arrival.rng)
        return _best_ranked_stay(ranks, arrival)

    return place


def _best_ranked_stay(ranks: np.ndarray, arrival: Arrival) -> np.ndarray:
    kept = np.zeros(len(ranks), bool)
    kept[np.argsort(ranks, kind="stable")[: arrival.capacity]] = True
    free = np.concatenate([np.flatnonzero(~kept[: arrival.size]), np.arange(arrival.size, kept.sum())])
    slots = np.full(len(arrival.new), DROP)
    slots[kept[arrival.size :]] = free
    return slots


def _joined(stored: Pool, new: Pool, padding: Padding) -> Pool:
    if not len(stored):
        return new

    def gathered(read: Callable[[Pool], Any]) -> Callable[[np.ndarray], Any]:
        def gather(positions: np.ndarray) -> Any:
            is_new = positions >= len(stored)
            pools = stored[positions[~is_new]], new[positions[is_new] - len(stored)]
            parts = [read(pool) for pool in pools if len(pool)] or [read(new[:0])]
            return samples.part_of(padding.joined(parts), np.argsort(np.argsort(is_new, kind="stable")))

        return gather

    columns = {name: np.concatenate([stored.column(name), new.column(name)]) for name in new.items.columns}
    targets = gathered(lambda pool: pool.targets) if new.items.targets else None
    items = Items(gathered(lambda pool: pool.samples), columns, new.items.step, targets)
    return Pool(items, np.arange(len(stored) + len(new)))


@dataclass(frozen=True)
class Policy:
    name: str
    summary: str
    place: Callable[[Arrival], np.ndarray]
    needs: tuple[str, ...] = ()  # Any of: classes, logits, features, and anything (for a user's rule).
    at_task_end: bool = False  # The benchmark gives it a whole task at once.
    rule: Score | None = None  # The user's, which may have state.

    @property
    def is_blind(self) -> bool:
        return not set(self.needs) - {"classes"}

    @property
    def needs_host(self) -> bool:
        """Whether it needs the model and the whole buffer during a step, which the graph engine cannot plan ahead."""
        return not (self.is_blind or self.at_task_end)


POLICIES = {
    policy.name: policy
    for policy in (
        Policy("reservoir", "every item of the stream is equally likely to be held", reservoir),
        Policy("class-balanced", "a reservoir for each class, of even sizes", class_balanced, ("classes",)),
        Policy("ring", "the newest items of each class", ring, ("classes",)),
        Policy(
            "herding",
            "items whose mean feature is nearest their class's",
            herding,
            ("classes", "features"),
            at_task_end=True,
        ),
        Policy("gss", "items whose gradients differ most", gss_greedy, ("logits",)),
    )
}


def policy_of(keep: str | Score) -> Policy:
    if isinstance(keep, str):
        check_name("storage policy", keep, POLICIES)
        return POLICIES[keep]
    check_signature(keep, "keep must be a storage policy's name or a function")
    return Policy(
        name_of_users_part(keep, POLICIES), "the user's own rule", highest_stay(keep), ("anything",), rule=keep
    )
