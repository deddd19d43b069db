"""A storage policy and a strategy over one set of slots. The training loop and ReplayBuffer both use it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from replaybench.errors import ReplayBenchError
from replaybench.memory import samples
from replaybench.memory.contents import Contents
from replaybench.memory.drawing import Candidates, Drawing, default_candidates
from replaybench.memory.journal import Journal
from replaybench.memory.packed import contents_like
from replaybench.memory.padding import NO_PADDING, Padding
from replaybench.memory.policies import Arrival, Policy, note_removals, reservoir
from replaybench.randomness import Streams
from replaybench.selection import scores
from replaybench.selection.access import Access, usual_target_key
from replaybench.selection.pool import Items, Pool
from replaybench.selection.strategies import Strategy
from replaybench.selection.view import ModelView

FORMAT = 3


class Memory:
    def __init__(
        self,
        capacity: int | None,
        strategy: Strategy,
        seed: int,
        candidates: Candidates | None,
        policy: Policy,
        access: Access,
        transform: Callable[[Any], Any],
        targets: Callable[[Any], Tensor] | None = None,
    ) -> None:
        self.strategy, self.candidates, self.policy = strategy, candidates, policy
        self.access, self.transform, self.targets = access, transform, targets
        self.journal = Journal()
        self.contents, self.streams = Contents(capacity, self.journal), Streams(seed)
        # Added to the names of the drawing streams, so that processes can store the same items but draw others.
        self.draw_suffix = ""

    def __len__(self) -> int:
        return self.contents.size

    def add(
        self,
        batch: Any,
        view: ModelView,
        task: int,
        uses: int,
        logits: Tensor | None = None,
        score: bool = True,
        given: Mapping[str, np.ndarray] | None = None,
    ) -> np.ndarray:
        """Returns the slot that each item was given, or DROP. `given` holds columns that the caller knows."""
        contents = self.contents
        structure, tensors = contents.unpack(batch)
        n = tensors[0].shape[0]
        if logits is not None:
            check_logits(logits, n)
        tasks, counts, draws = np.array([[task], [uses], [contents.draws]]).repeat(n, 1)
        unknown = np.full((2, n), np.nan)
        columns = {"task": tasks, "uses": counts, "last_used": draws, "score": unknown[0], "priority": unknown[1]}
        columns |= _label_column(batch, self.access, n, contents.padding) | dict(given or ())
        if n and contents.tensors and ("label" in columns) != ("label" in contents.columns):
            raise ReplayBenchError("this buffer's labels= differs from that of the buffer whose state it loaded")
        columns["id"], slots = np.arange(contents.seen, contents.seen + n), np.arange(contents.size, contents.size + n)
        new = Pool(self._items(partial(samples.read, structure, tensors), columns, contents.draws), np.arange(n))
        if score:
            self.rescore(new, view, logits)
        if n and contents.capacity is not None:
            rng = self.streams.at("storage", contents.seen)
            notes = self._notes_to_change()
            slots = self.policy.place(
                Arrival(new, contents.size, contents.capacity, self.stored, notes, view, rng, contents.padding)
            )
        contents.put(slots, structure, tensors, columns)
        return slots

    def first_offers(self, ids: np.ndarray) -> np.ndarray:
        """The positions of the ids that are new."""
        firsts = np.sort(np.unique(ids, return_index=True)[1])
        return firsts[~self.contents.offered.holds(ids[firsts]) & ~self.contents.removed.holds(ids[firsts])]

    def remove(self, ids: np.ndarray) -> int:
        """Removes these samples and their known copies. Returns how many were held."""
        contents = self.contents
        if contents.datasets:  # A trainer may offer the same samples again under other ids, so remember their content.
            contents.note_digests(np.flatnonzero(np.isin(contents.ids_of(np.arange(len(self))), ids)))
        ids = contents.digests.with_copies(ids)
        ids = ids[~contents.removed.holds(ids)]
        were_offered = contents.offered.holds(ids) if contents.takes_ids else (ids >= 0) & (ids < contents.seen)
        slots = np.flatnonzero(np.isin(contents.ids_of(np.arange(len(self))), ids))
        if len(slots):
            contents.remove(slots)
        if were_offered.any() and self.policy.place is reservoir:
            note_removals(self._notes_to_change(), len(slots), int(were_offered.sum()) - len(slots))
        # A user's id can be removed before it is offered. A position that the stream has not reached is ignored.
        contents.add_ids(contents.removed, ids if contents.takes_ids else ids[were_offered])
        return len(slots)

    def choose(self, k: int, view: ModelView, exclude_task: int | None = None) -> Pool:
        pool = self.propose(k, view, exclude_task)
        self.record(pool)
        return pool

    def propose(self, k: int, view: ModelView, exclude_task: int | None) -> Pool:
        """The next draw, which does not count until it is recorded."""
        contents = self.contents
        candidates = self.candidates or default_candidates(self.strategy, k)
        if candidates != "all" and candidates < k:
            raise ReplayBenchError(f"cannot choose {k} samples among {candidates} candidates")
        if not k or not contents.size:
            return self.stored(np.empty(0, np.int64))
        if self.strategy.cached_score and contents.may_lack_scores:
            self.rescore(self.stored(np.flatnonzero(np.isnan(contents.columns["score"][: contents.size]))), view)
            contents.may_lack_scores = False
        return self.next_drawing().choose(k, candidates, exclude_task, view)

    def next_drawing(self) -> Drawing:
        contents, step = self.contents, self.contents.draws + 1
        items = self._items(contents.read, contents.columns, step)
        items.is_filling = contents.capacity is not None and contents.seen <= contents.capacity
        return Drawing(items, contents.size, self.strategy, lambda use: self.streams.at(use + self.draw_suffix, step))

    def record(self, pool: Pool) -> None:
        self.contents.draws = pool.items.step
        self.count_use(pool, pool.items.step)

    def count_use(self, pool: Pool, draw: int) -> None:
        if len(pool):
            self.journal.note_rows(self.contents.columns["uses"], pool.slots)
            np.add.at(self.contents.columns["uses"], pool.slots, 1)
            pool.set_column("last_used", draw)

    def rescore(self, pool: Pool, view: ModelView, logits: Tensor | None = None) -> None:
        if self.strategy.cached_score and len(pool):
            pool.known_logits = logits
            rng = self.streams.at("scores", self.contents.draws + self.contents.seen)
            pool.set_column("score", scores.evaluate(self.strategy.cached_score, pool, view, rng))

    def stored(self, slots: np.ndarray | None = None) -> Pool:
        items = self._items(self.contents.read, self.contents.columns, self.contents.draws)
        return Pool(items, np.arange(len(self)) if slots is None else slots)

    def state(self) -> dict[str, Any]:
        settings = {"capacity": self.contents.capacity, "keep": self.policy.name, "select": self.strategy.name}
        return {"format": FORMAT, "seed": self.streams.seed, **settings, **self.contents.state()}

    def load(self, state: Mapping[str, Any]) -> None:
        try:
            if state["format"] not in (1, 2, FORMAT):
                raise ReplayBenchError(f"this buffer state has format {state['format']}; this release reads 1 to 3")
            for name, setting in (("capacity", self.contents.capacity), ("keep", self.policy.name)):
                if state[name] != setting:
                    raise ReplayBenchError(f"the state was saved with {name}={state[name]!r}, not {setting!r}")
            contents, streams = contents_like(self.contents, state), Streams(int(state["seed"]))
            contents.load(state)
            if contents.size and state["select"] != self.strategy.name:
                contents.columns["score"][:] = np.nan  # Another strategy's scores mean nothing to this one.
        except ReplayBenchError:
            raise
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise ReplayBenchError(f"this is not a whole buffer state ({type(error).__name__}: {error})") from error
        held = self.contents
        if len(removed := held.removed.without(contents.removed)):
            if held.takes_ids != contents.takes_ids or not (held.takes_ids or removed.max() < contents.seen):
                raise ReplayBenchError(
                    "this buffer has removed samples that cannot be told apart in this state; load it into a new buffer"
                )
            contents.datasets |= held.datasets if held.takes_ids else {}
            if held.takes_ids:
                contents.digests = contents.digests.extended(held.digests.ids, held.digests.values)
        self.contents, self.streams = contents, streams
        if len(removed):
            self.remove(removed)

    def start_padding(self, padding: Padding) -> None:
        """Repacks the held samples with this padding, unless they are already stored in a folder."""
        if not (self.contents.folder and self.contents.tensors):
            state = self.state() | {"pad": {"values": padding.values, "side": padding.side}}
            state.pop("records", None)
            self.load(state)

    def _notes_to_change(self) -> dict[int, list[int]]:
        """The policy's notes, copied first so that the journal can restore the old ones unchanged."""
        self.contents.notes = {label: list(note) for label, note in self.contents.notes.items()}
        return self.contents.notes

    def _items(self, read: Callable[[np.ndarray], Any], columns: dict[str, np.ndarray], step: int) -> Items:
        targets = self.targets
        return Items(
            lambda slots: self.transform(read(slots)),
            columns,
            step,
            targets=targets and (lambda slots: targets(read(slots))),
            before_write=self.journal.note_rows if columns is self.contents.columns else None,
        )


def loose_pool(batch: Any, access: Access, padding: Padding = NO_PADDING) -> Pool:
    """A pool over samples that are in no buffer: the incoming batch, or generated candidates."""
    structure = samples.outline(batch)
    tensors = samples.leaves(batch, structure)
    n = tensors[0].shape[0]
    items = Items(lambda rows: samples.read(structure, tensors, rows), _label_column(batch, access, n, padding))
    return Pool(items, np.arange(n))


def check_logits(logits: Any, n: int) -> None:
    if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[0] != n:
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise ReplayBenchError(f"logits must be a tensor shaped ({n}, classes), not {found}")


def _label_column(batch: Any, access: Access, n: int, padding: Padding) -> dict[str, np.ndarray]:
    if padding and access.labels is None and usual_target_key(batch) in padding.values:
        return {}  # A padded target is a sequence, not a class label, even where its length is 1.
    labels = access.labels_of(batch)
    if labels is not None and labels.shape[0] != n:
        raise ReplayBenchError(f"labels= gives {len(labels)} labels for {n} samples")
    return {} if labels is None else {"label": labels.cpu().numpy()}
