"""Adding replayed samples to a framework's batches. Nothing here knows a framework."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from numbers import Real
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import IterableDataset

from replaybench.errors import ReplayBenchError, check_name, shown
from replaybench.integrations import loaders
from replaybench.memory import samples
from replaybench.memory.buffer import ReplayBuffer, all_or_nothing
from replaybench.memory.padding import NO_PADDING, Padding, Side
from replaybench.randomness import Streams
from replaybench.selection import strategies
from replaybench.selection.isolation import kept_random_state, seed_global_generators
from replaybench.selection.pool import NoLabels

FORMAT = 1
_ID_BITS = 40  # Row r of a buffer's n-th data set has the id n * 2**40 + r.
_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class Host:
    """What the mixer needs to know about the framework's training run."""

    new_dataset: Any
    collate: Callable[[list[Any]], Any]
    prepare: Callable[[Any], Any]  # Does to a collated batch what the framework has done to a new one.
    seed: int
    rank: int
    processes: int
    loss: Callable[[nn.Module, Any], Tensor] | None = None
    forward: Callable[[nn.Module, Any], Tensor] | None = None


class Mixer:
    host: Host  # Given to `start`.

    def __init__(self, dataset: Any, buffer: ReplayBuffer | None, share: Any, select: strategies.Select | None) -> None:
        if (dataset is None) == (buffer is None):
            raise ReplayBenchError("give either replay_dataset or replay_buffer")
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 <= float(share) < 1:
            raise ReplayBenchError(f"replay_share must be at least 0 and less than 1, not {shown(share)}")
        if buffer is not None and not isinstance(buffer, ReplayBuffer):
            raise ReplayBenchError(f"replay_buffer must be a ReplayBuffer, not {type(buffer).__name__}")
        if dataset is not None and (
            is_stream(dataset) or isinstance(dataset, str | bytes | Mapping) or not len(dataset)
        ):
            raise ReplayBenchError("replay_dataset must have rows and a length; put a stream into a replay_buffer")
        self.select = "random" if select is None else select
        name = strategies.parse(self.select).name
        if buffer is not None and select is not None and name != buffer._memory.strategy.name:
            raise ReplayBenchError("a replay_buffer has its own strategy; pass ReplayBuffer(select=...) instead")
        self.dataset, self.share = dataset, float(share)
        self.buffer = ReplayBuffer(None) if buffer is None else buffer
        self.padding = NO_PADDING
        self._side_is_said = self._side_is_guessed = False
        self._first_batch: Any = None
        self.new = self.old = 0
        self._owed = 0.0

    @property
    def replayed_share(self) -> float:
        return self.old / max(1, self.old + self.new)

    def start(self, host: Host) -> None:
        self.host, self._streams, self._first_batch = host, Streams(host.seed), None
        self.new, self.old, self._owed = 0, 0, 0.0
        if self.dataset is not None:
            # Row numbers stand for the samples, which are read and collated only when drawn.
            self.buffer = ReplayBuffer(None, self.select, seed=host.seed)
            self.buffer.add(torch.arange(len(self.dataset)))

    def start_padding(
        self, values: Mapping[Any, float], said: Side | None, batch: Any = None, usual: Side | None = None
    ) -> None:
        """Settles the padding, and gives it to a buffer that has none.

        The side is the one that the user `said`, or else the one that the collator is seen to pad on, or else `usual`.
        """
        held = self.buffer._memory.contents.padding
        padding, side = Padding(held.values | dict(values)), said or loaders.side_of_mask(batch)
        for dataset in (self.host.new_dataset, self.dataset):
            if padding and not side and not is_stream(dataset):
                with self._separate_randomness("trying"), self._reading(dataset):
                    side = loaders.side_of_collator(self.host.collate, _some_rows(dataset), padding)
        if held and side not in (None, held.side):
            raise ReplayBenchError(
                f"batches are padded on the {side}, but the replay_buffer on the {held.side}; "
                "give both the same side, with replay_pad_side= and ReplayBuffer(pad_side=...)"
            )
        side = held.side if held else side or usual
        self.padding = replace(padding, side=side or "right")
        self._side_is_said, self._side_is_guessed = bool(said), not side
        if self.dataset is None and padding and not held:
            _start_padding(self.buffer, self.padding)

    def check_storable(self) -> None:
        """Finds out before training whether the buffer will take the new samples after it."""
        if self.dataset is not None:
            return
        memory = self.buffer._memory
        if {"logits", "features"} & set(memory.policy.needs):
            raise ReplayBenchError(f"keep={memory.policy.name} needs the model, so it cannot fill a replay_buffer")
        with self._separate_randomness("storing"):
            for _, batch in islice(self._new_batches(2), 1):
                memory.contents.unpack(batch)
                if "classes" in memory.policy.needs and memory.access.labels_of(batch) is None:
                    raise ReplayBenchError(f"keep={memory.policy.name} needs a class for each sample; give labels=")

    def check_sampled_whole(self, loader: Any) -> None:
        """Rows that a sampler leaves out may be held-out data, and must not be stored."""
        if self.dataset is not None or is_stream(loader.dataset):
            return
        with kept_random_state():
            is_whole = loaders.samples_every_row(loader, self.host.processes)
        if not is_whole:
            raise ReplayBenchError(
                "a replay_buffer stores the loader's whole data set, which this sampler may not cover; "
                "choose the rows with torch.utils.data.Subset"
            )

    def draw(self, batch: Any, model: nn.Module, optimizer: Optimizer | None) -> list[Any]:
        """The batches to replay beside this one: several if the buffer is too small, none if no sample is due."""
        n = count(batch)
        self.new += n
        if not len(self.buffer):
            return []
        owed = self._owed + n * self.share / (1 - self.share)
        k = int(owed + 1e-9)
        self._owed, self.old = owed - k, self.old + k
        drawn: list[Any] = []
        if k:
            buffer = self._buffer_for_host()
            with self._separate_randomness("drawing"):
                while wanted := k - sum(map(count, drawn)):
                    try:
                        drawn.append(buffer.sample(wanted, model, incoming=batch, optimizer=optimizer))
                    except NoLabels:
                        if self.dataset is None:
                            raise
                        remedy = "use a replay_buffer" + ("" if self.host.loss else ", or for a loss, replay_loss=")
                        raise ReplayBenchError(f"this strategy needs stored class labels; {remedy}") from None
                    if not count(drawn[-1]):
                        raise ReplayBenchError(f"the strategy chose nothing when asked for {wanted} samples")
        return drawn

    def joined(self, batch: Any, drawn: list[Any]) -> Any:
        """The new rows, and then the replayed ones."""
        for old in drawn:
            ours, theirs = (sorted(map(samples.name_of, samples.paths(samples.outline(b)))) for b in (batch, old))
            if ours != theirs:
                raise ReplayBenchError(f"a new batch has {', '.join(ours)}, but a replayed one {', '.join(theirs)}")
        self._check_side([batch, *drawn])
        try:
            if not len(self.buffer):
                # Batches that cannot be joined could not be stored after training either.
                self._first_batch = _no_rows(batch) if self._first_batch is None else self._first_batch
                self.padding.joined([self._first_batch, _no_rows(batch)])
            return self.padding.joined([batch, *drawn]) if drawn else batch
        except ReplayBenchError as error:
            raise ReplayBenchError(str(error).replace(" pad=", " replay_pad=")) from None

    def store_new_samples(self) -> None:
        """Called after training. Stored sooner, new samples would evict old ones and be replayed as if old.

        Every process offers the same samples, and so ends with the same buffer.
        """
        if self.dataset is not None:
            return
        contents, name = self.buffer._memory.contents, self._fingerprint()
        if name in contents.datasets and not contents.takes_ids:
            return
        buffer = copy.copy(self.buffer)
        buffer._checks_lists = False  # A list from the collator is always one batch.
        if contents.folder:
            buffer.save()  # Saved cells are never overwritten, so a failure can restore the evicted samples.
        with self._separate_randomness("storing"):
            _add_data_set(buffer, name, self._checked_new_batches())
        if contents.folder:
            buffer.save()

    def _checked_new_batches(self) -> Iterator[tuple[np.ndarray, Any]]:
        for rows, batch in self._new_batches(self.new * self.host.processes):
            self._check_side([batch])
            yield rows, batch

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "rows": self._rows,
            "counts": [self.new, self.old, self._owed],
            "buffer": self.buffer.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("format") != FORMAT:
            raise ReplayBenchError(f"this replay state has format {state.get('format')}; this release reads {FORMAT}")
        if state["rows"] != self._rows:
            then, now = (
                f"a replay_dataset of {n} rows" if n else "a replay_buffer" for n in (state["rows"], self._rows)
            )
            raise ReplayBenchError(f"the checkpoint was saved with {then}, not {now}")
        contents, saved = self.buffer._memory.contents, state["buffer"]
        if contents.folder and (contents.seen, -contents.size) > (saved["seen"], -len(saved["columns"]["id"])):
            raise ReplayBenchError(
                "the replay_buffer's folder has changed since this checkpoint, and resuming would undo that"
            )
        self.buffer.load_state_dict(saved)
        self.new, self.old, self._owed = state["counts"]

    @property
    def _rows(self) -> int | None:
        return None if self.dataset is None else len(self.dataset)

    def _check_side(self, batches: list[Any]) -> None:
        if self._side_is_said or not self.padding:
            return
        sides = set(filter(None, map(loaders.side_of_mask, batches)))
        if other := sides - {self.padding.side}:
            raise ReplayBenchError(
                f"a batch is padded on the {other.pop()}, but replay pads on the {self.padding.side}; "
                "say the side with replay_pad_side="
            )
        if self._side_is_guessed and not sides:
            structure = samples.outline(batches[0])
            if len({tuple(part.shape[1:] for part in samples.leaves(batch, structure)) for batch in batches}) == 1:
                return
            raise ReplayBenchError(
                "batches differ in length, and nothing shows on which side to pad them; say it with replay_pad_side="
            )
        self._side_is_guessed = False

    def _fingerprint(self) -> str:
        """Equal for the same data in the same order, in any process and under any seed."""
        dataset = self.host.new_dataset
        digest = hashlib.sha256(b"stream" if is_stream(dataset) else b"%d" % len(dataset))
        with kept_random_state():
            seed_global_generators(Streams(0).at("fingerprint"))
            for row in _some_rows(dataset):  # One by one, so that none is padded.
                batch = self.host.collate([row])
                for part in samples.leaves(batch, samples.outline(batch)):
                    digest.update(part.cpu().double().numpy().tobytes())
        return digest.hexdigest()

    def _buffer_for_host(self) -> ReplayBuffer:
        """A shallow copy that shares the contents and has this run's functions, so the user's buffer keeps its own."""
        host, held = self.host, self.buffer._memory
        buffer, memory = copy.copy(self.buffer), copy.copy(held)
        read = held.transform if self.dataset is None else lambda rows: self._collated(self.dataset, rows.tolist())
        memory.transform, memory.draw_suffix = lambda stored: host.prepare(read(stored)), f"/{host.rank}"
        # A user who gave the buffer forward= and no loss= wants the cross-entropy of those logits, not the host's loss.
        if not held.access.forward:
            memory.access = replace(held.access, forward=host.forward, loss=held.access.loss or host.loss)
        buffer._memory, buffer._checks_lists = memory, False
        return buffer

    def _new_batches(self, trained: int) -> Iterator[tuple[np.ndarray, Any]]:
        """Each sample once, and no more of them than were trained on."""
        dataset = self.host.new_dataset
        if is_stream(dataset):
            stream = enumerate(islice(dataset, trained))
            while part := list(islice(stream, _ROWS_AT_ONCE)):
                yield np.array([row for row, _ in part]), self.host.collate([sample for _, sample in part])
        else:
            rows = np.sort(self._streams.at("rows").choice(len(dataset), min(trained, len(dataset)), replace=False))
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                yield (chosen := rows[start : start + _ROWS_AT_ONCE]), self._collated(dataset, chosen.tolist())

    def _collated(self, dataset: Any, rows: list[int]) -> Any:
        with self._reading(dataset):
            return self.host.collate(_fetched(dataset, rows))

    @contextmanager
    def _reading(self, dataset: Any) -> Iterator[None]:
        """A collator's own error does not say whose rows it was given."""
        try:
            yield
        except Exception as error:
            if dataset is self.dataset:
                error.add_note("These rows are from replay_dataset, which must be prepared like the new data.")
            raise

    @contextmanager
    def _separate_randomness(self, purpose: str) -> Iterator[None]:
        """Seeds the global generators for a collator that uses them, and restores them afterwards.

        Their state could not be relied on, since a resumed Trainer restores it only after its first batch.
        """
        with kept_random_state():
            is_drawing = purpose == "drawing"
            seed_global_generators(self._streams.at(f"{purpose}/{self.host.rank * is_drawing}", self.new * is_drawing))
            yield


@all_or_nothing
def _start_padding(buffer: ReplayBuffer, padding: Padding) -> None:
    buffer._memory.start_padding(padding)


@all_or_nothing
def _add_data_set(buffer: ReplayBuffer, name: str, batches: Iterator[tuple[np.ndarray, Any]]) -> None:
    """All or nothing, since repeating the training would store a half-stored data set again as a new one."""
    memory, contents = buffer._memory, buffer._memory.contents
    used = contents.offered.blocks(_ID_BITS) | set(contents.datasets.values())
    block = contents.datasets.get(name, min(set(range(len(used) + 1)) - used))
    task = int(memory.stored().tasks.max()) + 1 if len(memory) else 0
    for rows, batch in batches:
        buffer.add(batch, task=task, ids=(block << _ID_BITS) + rows if contents.takes_ids else None)
    contents.datasets = contents.datasets | {name: block}


def checked_padding(pad: Mapping[Any, float] | None, side: Side | None) -> tuple[dict[Any, float], Side | None]:
    if side is not None:
        check_name("replay_pad_side", side, get_args(Side))
    return Padding.checked(pad, "right").values, side


def count(batch: Any) -> int:
    return len(samples.leaves(batch, samples.outline(batch))[0])


def _fetched(dataset: Any, rows: list[int]) -> Any:
    fetch = getattr(dataset, "__getitems__", None)
    return fetch(rows) if fetch else [dataset[row] for row in rows]


def _some_rows(dataset: Any) -> Any:
    if is_stream(dataset):
        return list(islice(dataset, _ROWS_AT_ONCE))
    return _fetched(dataset, np.unique(np.linspace(0, len(dataset) - 1, _ROWS_AT_ONCE).round().astype(int)).tolist())


def _no_rows(batch: Any) -> Any:
    return samples.part_of(batch, np.empty(0, np.int64))


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"))
