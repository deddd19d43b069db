"""Storage policies: for each new item, the slot that it takes, or DROP.

Free slots are filled in order, and when two items of a batch get one slot the later one stays.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import normalize

from replaybench.errors import Diverged
from replaybench.selection.pool import Pool
from replaybench.selection.view import ModelView

DROP = -1


@dataclass
class Offer:
    new: Pool
    size: int
    capacity: int
    stored: Callable[[], Pool]
    notes: dict[int, list[int]]  # Whatever the policy remembers about each class. It is saved with the buffer.
    view: ModelView
    rng: Generator


def reservoir(offer: Offer) -> np.ndarray:
    """Every item of the stream is equally likely to be held."""
    positions = offer.new.ids
    slots = np.where(positions < offer.capacity, positions, offer.rng.integers(0, positions + 1))
    return np.where(slots < offer.capacity, slots, DROP)


def class_balanced(offer: Offer) -> np.ndarray:
    """Chrysakis and Moens's class-balancing reservoir."""
    labels, slots = _Labels(offer), []
    for label in offer.new.labels.tolist():
        seen, full = offer.notes.get(label, (0, 0))
        offer.notes[label] = [seen + 1, full]
        if labels.size < offer.capacity:
            slots.append(labels.put(labels.size, label))
            continue
        largest = labels.largest()
        for name in largest:
            offer.notes[name][1] = 1
        if not offer.notes[label][1]:
            slots.append(labels.put(offer.rng.choice(labels.slots_of(largest)), label))
        elif offer.rng.random() < labels.counts[label] / (seen + 1):
            slots.append(offer.rng.choice(labels.slots_of([label])))
        else:
            slots.append(DROP)
    return np.array(slots)


def ring(offer: Offer) -> np.ndarray:
    """The newest items of each class. A class grows at the cost of the oldest item of a larger one."""
    labels, slots = _Labels(offer), []
    arrivals = np.concatenate([offer.stored().ids, offer.new.ids])
    for label, arrival in zip(offer.new.labels.tolist(), offer.new.ids, strict=True):
        slot = labels.size
        if slot == offer.capacity:
            largest = labels.largest()
            even = labels.counts[label] >= max(1, labels.counts[largest[0]] - 1)
            rivals = labels.slots_of([label] if even else largest)
            slot = rivals[arrivals[rivals].argmin()]
        arrivals[slot] = arrival
        slots.append(labels.put(slot, label))
    return np.array(slots)


def herding(offer: Offer) -> np.ndarray:
    """Classes in the batch are ranked afresh, stored items included; the others shrink by their old ranks."""
    new, stored = offer.new, offer.stored()
    labels = np.concatenate([stored.labels, new.labels])
    ranks = np.concatenate([stored.column("priority"), np.zeros(len(new))])
    for label in np.unique(new.labels):
        parts = [pool[pool.labels == label] for pool in (stored, new)]
        features = normalize(torch.cat([offer.view.features(part, final=True) for part in parts if len(part)]))
        offer.view.refuse_non_finite()
        ranks[labels == label] = herding_ranks(features, offer.capacity)
    # Cutting at one rank for all classes hands a small class's unused quota to the others.
    kept = np.zeros(len(labels), bool)
    kept[np.argsort(ranks, kind="stable")[: offer.capacity]] = True
    stored.set_column("priority", ranks[: offer.size])
    new.set_column("priority", ranks[offer.size :])
    free = np.concatenate([np.flatnonzero(~kept[: offer.size]), np.arange(offer.size, kept.sum())])
    slots = np.full(len(new), DROP)
    slots[kept[offer.size :]] = free
    return slots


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


def gss_greedy(offer: Offer, batches: int = 10, batch: int = 10) -> np.ndarray:
    """Keeps items whose gradients point away from those of the stored ones."""
    new, stored, rng = offer.new, offer.stored(), offer.rng
    similarities = np.ones(len(new))
    if len(stored):
        sample = rng.choice(len(stored), min(len(stored), batches * batch), replace=False)
        parts = np.array_split(sample, -(-len(sample) // batch))
        directions = normalize(torch.stack([offer.view.gradient(stored[part]) for part in parts]))
        cosines = [directions @ normalize(offer.view.gradient(new[[item]]), dim=0) for item in range(len(new))]
        similarities = np.maximum(1 + torch.stack(cosines).amax(1).cpu().double().numpy(), 1e-12)
        if not np.isfinite(similarities).all():
            raise Diverged("the model's gradients are NaN or infinite, so samples cannot be compared")
    new.set_column("priority", similarities)
    held, slots = stored.column("priority"), []
    for similarity in similarities:
        slot = DROP
        if len(held) < offer.capacity:
            slot, held = len(held), np.append(held, similarity)
        elif similarity < 1:
            victim = rng.choice(len(held), p=held / held.sum())
            if rng.random() < held[victim] / (held[victim] + similarity):
                slot, held[victim] = victim, similarity
        slots.append(slot)
    return np.array(slots)


class _Labels:
    """The stored labels, kept current while a batch is placed item by item."""

    def __init__(self, offer: Offer) -> None:
        stored = offer.stored().labels
        self.size = len(stored)
        self.labels = np.concatenate([stored, offer.new.labels])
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


POLICIES: dict[str, Callable[[Offer], np.ndarray]] = {
    "reservoir": reservoir,
    "class-balanced": class_balanced,
    "ring": ring,
    "herding": herding,
    "gss": gss_greedy,
}
