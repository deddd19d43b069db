"""Filling a replay_buffer with the samples that a framework has trained on."""

import copy
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np

from replaybench.errors import ReplayBenchError
from replaybench.integrations import loaders
from replaybench.integrations.host import ROWS_AT_ONCE, Host, count, fetched, is_stream, some_rows
from replaybench.memory import samples
from replaybench.memory.buffer import ReplayBuffer, all_or_nothing
from replaybench.memory.ids import digest_of
from replaybench.memory.padding import Padding
from replaybench.randomness import Streams
from replaybench.selection.isolation import kept_random_state, seed_global_generators

_ID_BITS = 40  # Row r of a buffer's n-th data set has the id n * 2**40 + r.


class Storer:
    """Each row is collated alone, so what is stored holds no padding from its neighbours."""

    def __init__(self, buffer: ReplayBuffer, host: Host) -> None:
        self._buffer, self._host, self._streams = buffer, host, Streams(host.seed)
        self._first_batch: Any = None

    def check_sampled_whole(self, loader: Any) -> None:
        """Rows that a sampler leaves out may be held-out data, and must not be stored."""
        if is_stream(loader.dataset):
            return
        with kept_random_state():
            is_whole = loaders.samples_every_row(loader, self._host.processes)
        if not is_whole:
            raise ReplayBenchError(
                "a replay_buffer stores the loader's whole data set, which this sampler may not cover; "
                "choose the rows with torch.utils.data.Subset"
            )

    def examples(self) -> list[Any]:
        """Some of the new samples, each as a batch of one."""
        with self._seeded():
            batches = [self._host.collate([row]) for row in some_rows(self._host.new_dataset)]
        try:
            if any(count(batch) != 1 for batch in batches):
                raise ReplayBenchError("one sample gives several rows")
        except ReplayBenchError as error:
            raise ReplayBenchError(
                f"a replay_buffer needs tensors with one row for each sample, but {error}; for packed or "
                "padding-free batches, preference pairs or image patches, give the old data as replay_dataset"
            ) from None
        return batches

    def start_padding(self, padding: Padding) -> None:
        if padding and not self._buffer._memory.contents.padding:
            _start_padding(self._buffer, padding)

    def check_storable(self, examples: list[Any]) -> None:
        """Finds out before training whether the buffer will take the new samples after it."""
        memory = self._buffer._memory
        if {"logits", "features"} & set(memory.policy.needs):
            raise ReplayBenchError(f"keep={memory.policy.name} needs the model, so it cannot fill a replay_buffer")
        with naming_replay_pad():
            memory.contents.unpack(batch := memory.contents.padding.joined(examples))
        if "classes" in memory.policy.needs and memory.access.labels_of(batch) is None:
            raise ReplayBenchError(f"keep={memory.policy.name} needs a class for each sample; give labels=")

    def check_shapes(self, batch: Any, padding: Padding) -> None:
        """Stops training at the first batch of a shape that could not be stored after it."""
        empty = samples.part_of(batch, np.empty(0, np.int64))
        self._first_batch = empty if self._first_batch is None else self._first_batch
        with naming_replay_pad():
            padding.joined([self._first_batch, empty])

    def store(self, trained: int) -> None:
        """Called after training. Stored sooner, new samples would evict old ones and be replayed as if old.

        Every process offers the same samples, and so ends with the same buffer.
        """
        contents, name = self._buffer._memory.contents, self._fingerprint()
        if name in contents.datasets and not contents.takes_ids:
            return
        while name in contents.datasets and self._has_edited_rows(contents.datasets[name], trained):
            name += "+"  # The fingerprint reads only some rows. An edited data set counts as another, with new ids.
        buffer = copy.copy(self._buffer)
        buffer._checks_lists = False  # A list from the collator is always one batch.
        if contents.folder:
            buffer.save()  # Saved cells are never overwritten, so a failure can restore the evicted samples.
        with self._seeded():
            _add_data_set(buffer, name, self._new_samples(trained))
        if contents.folder:
            buffer.save()

    def _has_edited_rows(self, block: int, trained: int) -> bool:
        digests = self._buffer._memory.contents.digests
        known = dict(zip(digests.ids.tolist(), digests.values.tolist(), strict=True))
        with self._seeded():
            rows = (row for part in self._new_samples(trained) for row in part)
            return any(known.get((block << _ID_BITS) + row, digest) != digest for row, digest, _ in rows)

    def _new_samples(self, trained: int) -> Iterator[list[tuple[int, int, Any]]]:
        """The row, digest and batch of each sample, and of no more of them than were trained on."""
        dataset, collate = self._host.new_dataset, self._host.collate
        if is_stream(dataset):
            rows: Iterator[tuple[int, Any]] = enumerate(islice(dataset, trained))
        else:
            chosen = self._streams.at("rows").choice(len(dataset), min(trained, len(dataset)), replace=False)
            rows = ((row, None) for row in np.sort(chosen).tolist())

        def batch_of(row: int, streamed: Any) -> Any:
            return collate(fetched(dataset, [row]) if streamed is None else [streamed])

        fixed = Streams(0)
        while part := list(islice(rows, ROWS_AT_ONCE)):
            digests = []
            with kept_random_state():
                for row in part:
                    # Under one seed, random masks and augmentations leave a sample the same digest in every run.
                    seed_global_generators(fixed.at("digest"))
                    digests.append(digest_of(batch_of(*row)))
            yield [(row[0], digest, batch_of(*row)) for row, digest in zip(part, digests, strict=True)]

    def _fingerprint(self) -> str:
        """Equal for the same data in the same order, in any process and under any seed."""
        dataset = self._host.new_dataset
        digest = hashlib.sha256(b"stream" if is_stream(dataset) else b"%d" % len(dataset))
        with kept_random_state():
            seed_global_generators(Streams(0).at("fingerprint"))
            for row in some_rows(dataset):
                batch = self._host.collate([row])
                for part in samples.leaves(batch, samples.outline(batch)):
                    digest.update(part.cpu().double().numpy().tobytes())
        return digest.hexdigest()

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """A collator that draws random numbers then gives every process the same, and leaves training's alone."""
        with kept_random_state():
            seed_global_generators(self._streams.at("storing/0"))
            yield


@contextmanager
def naming_replay_pad() -> Iterator[None]:
    """The buffer's messages name its own argument, which the trainers call replay_pad."""
    try:
        yield
    except ReplayBenchError as error:
        raise ReplayBenchError(str(error).replace(" pad=", " replay_pad=")) from None


@all_or_nothing
def _start_padding(buffer: ReplayBuffer, padding: Padding) -> None:
    buffer._memory.start_padding(padding)


@all_or_nothing
def _add_data_set(buffer: ReplayBuffer, name: str, parts: Iterator[list[tuple[int, int, Any]]]) -> None:
    """All or nothing, since repeating the training would store a half-stored data set again as a new one."""
    memory, contents = buffer._memory, buffer._memory.contents
    used = contents.offered.blocks(_ID_BITS) | set(contents.datasets.values())
    block = contents.datasets.get(name, min(set(range(len(used) + 1)) - used))
    task = int(memory.stored().tasks.max()) + 1 if len(memory) else 0
    contents.note_digests(np.arange(len(memory)))
    known, takes_ids = set(contents.digests.values.tolist()), contents.takes_ids
    digests: dict[int, int] = {}
    for part in parts:
        new = [((block << _ID_BITS) + row, digest, batch) for row, digest, batch in part if digest not in known]
        if takes_ids:
            # A known sample is not stored again, but its id in this data set must be able to remove it.
            digests |= {(block << _ID_BITS) + row: digest for row, digest, _ in part}
        else:
            digests |= {contents.seen + place: digest for place, (_, digest, _) in enumerate(new)}
        if new:
            ids, _, batches = zip(*new, strict=True)
            buffer.add(contents.padding.joined(list(batches)), task=task, ids=ids if takes_ids else None)
    offered = np.fromiter(digests, np.int64)
    contents.digests = contents.digests.extended(offered, list(digests.values()))
    contents.datasets = contents.datasets | {name: block}
    # An id may have been removed before its content was known. Its copies go now.
    if len(barred := offered[contents.removed.holds(offered)]) and memory.remove(barred) and contents.folder:
        contents.folder.plan_wipe()
