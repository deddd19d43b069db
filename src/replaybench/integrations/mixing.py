"""Which old samples are due beside a framework's new ones. Nothing here knows a framework."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from numbers import Real
from typing import Any, get_args

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from replaybench.errors import ReplayBenchError, check_name, shown
from replaybench.integrations import old_data
from replaybench.integrations.host import Host, fetched, is_stream
from replaybench.integrations.scoring import BatchLossView, SmallPassView, chosen_slots
from replaybench.integrations.storing import Storer
from replaybench.memory.buffer import ReplayBuffer
from replaybench.memory.memory import Memory, loose_pool
from replaybench.memory.padding import Padding, Side
from replaybench.randomness import Streams
from replaybench.selection import strategies
from replaybench.selection.isolation import kept_random_state, seed_global_generators
from replaybench.selection.pool import NoLabels
from replaybench.selection.view import ModelView

FORMAT = 2


class Mixer:
    host: Host  # Given to `start`.

    def __init__(self, dataset: Any, buffer: ReplayBuffer | None, share: Any, select: strategies.Select | None) -> None:
        if dataset is not None and buffer is not None:
            raise ReplayBenchError("give either replay_dataset or replay_buffer, not both")
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 <= float(share) < 1:
            raise ReplayBenchError(f"replay_share must be at least 0 and less than 1, not {shown(share)}")
        if buffer is not None and not isinstance(buffer, ReplayBuffer):
            raise ReplayBenchError(f"replay_buffer must be a ReplayBuffer, not {type(buffer).__name__}")
        if dataset is not None:
            old_data.check_form(dataset)
        self.dataset, self.share = dataset, float(share)
        self.select = "random" if select is None else select
        name = strategies.parse(self.select).name
        if buffer is not None and select is not None and name != buffer._memory.strategy.name:
            raise ReplayBenchError("a replay_buffer has its own strategy; pass ReplayBuffer(select=...) instead")
        if self._is_streamed and name != "random":
            raise ReplayBenchError(f"a stream is replayed in its order; to choose by {name}, give a list or a Dataset")
        self.buffer = ReplayBuffer(None) if buffer is None else buffer
        self.storer: Storer | None = None  # Only a replay_buffer has one.
        self.new = self.old = 0
        self._owed = 0.0
        self._stream: Iterator[Any] | None = None

    @property
    def replayed_share(self) -> float:
        return self.old / max(1, self.old + self.new)

    @property
    def has_old_samples(self) -> bool:
        return self.dataset is not None or len(self.buffer) > 0

    def start(self, host: Host, held_out: Sequence[int] = ()) -> None:
        """The `held_out` rows of the data set are never drawn."""
        self.host, self._streams, self._stream = host, Streams(host.seed), None
        self.new, self.old, self._owed = 0, 0, 0.0
        if self.dataset is None:
            self.storer = Storer(self.buffer, host)
            return
        old_data.check_class_names(self.dataset, host.new_dataset)
        # Row numbers stand for the samples, which are read and collated only when drawn.
        self.buffer = ReplayBuffer(None, self.select, seed=host.seed)
        if not self._is_streamed and len(self.dataset):
            self.buffer.add(torch.from_numpy(np.delete(np.arange(len(self.dataset)), list(held_out))))

    def due(self, n: int) -> float:
        """How many old samples go with n new ones."""
        return n * self.share / (1 - self.share)

    def draw(self, n: int, batch: Any, model: nn.Module, optimizer: Optimizer | None, largest_pass: int) -> list[Any]:
        """Picks the samples that are due beside this batch of n. `batches_of` reads them."""
        self.new += n
        if not self.has_old_samples:
            return []
        owed = self._owed + self.due(n)
        k = int(owed + 1e-9)
        picks: list[Any] = []
        if k:
            with self.separate_randomness("drawing", self.new):
                picks = (
                    self._streamed(k) if self._is_streamed else self._slots(k, batch, model, optimizer, largest_pass)
                )
        self._owed, self.old = owed - k, self.old + k
        return picks

    def batches_of(self, groups: list[list[Any]]) -> list[Any]:
        """A batch for each group of picks."""
        with self.separate_randomness("collating", self.new):
            if self._is_streamed:
                with old_data.naming_old_rows():
                    return [self.host.prepare(self.host.collate(rows)) for rows in groups]
            memory = self._memory_for_host()
            return [memory.stored(np.array(slots)).samples for slots in groups]

    def store_new_samples(self) -> None:
        if self.storer:
            self.storer.store(self.new * self.host.processes)

    @contextmanager
    def separate_randomness(self, purpose: str, step: int = 0) -> Iterator[None]:
        """Seeds the global generators for a collator that uses them, and restores them afterwards.

        Their state could not be relied on, since a resumed Trainer restores it only after its first batch.
        """
        with kept_random_state():
            seed_global_generators(self._streams.at(f"{purpose}/{self.host.rank}", step))
            yield

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        state = {"format": FORMAT, "rows": self._rows, "counts": [self.new, self.old, self._owed]}
        memory = self.buffer._memory
        if self.dataset is None or memory.strategy.needs & {"history", "anything"}:
            return state | {"buffer": self.buffer.state_dict()}
        # Such a strategy remembers nothing about a row, so the number of its draws is its whole state.
        return state | {"draws": memory.contents.draws}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("format") not in (1, FORMAT):
            raise ReplayBenchError(f"this replay state has format {state.get('format')}; this release reads 1 and 2")
        if state["rows"] != self._rows:
            raise ReplayBenchError(f"the checkpoint was saved with {_source(state['rows'])}, not {_source(self._rows)}")
        contents = self.buffer._memory.contents
        if saved := state.get("buffer"):
            if contents.folder and (contents.seen, -contents.size) > (saved["seen"], -len(saved["columns"]["id"])):
                raise ReplayBenchError(
                    "the replay_buffer's folder has changed since this checkpoint, and resuming would undo that"
                )
            self.buffer.load_state_dict(saved)
        else:
            contents.draws = state["draws"]
        self.new, self.old, self._owed = state["counts"]
        self._stream = None

    @property
    def _rows(self) -> int | str | None:
        return None if self.dataset is None else "stream" if self._is_streamed else len(self.dataset)

    # Drawing

    @property
    def _is_streamed(self) -> bool:
        return self.dataset is not None and is_stream(self.dataset)

    def _streamed(self, k: int) -> list[Any]:
        """The processes take the stream's rows in turn. A resumed run first skips those already replayed."""
        if self._stream is None:
            first = self.old * self.host.processes + self.host.rank
            self._stream = islice(old_data.endlessly(self.dataset), first, None, self.host.processes)
        return list(islice(self._stream, k))

    def _slots(self, k: int, batch: Any, model: nn.Module, optimizer: Optimizer | None, largest_pass: int) -> list[int]:
        memory = self._memory_for_host()
        incoming = partial(loose_pool, batch, memory.access, memory.contents.padding)
        arguments = model, memory.access, self.buffer._norm, incoming, optimizer
        view: ModelView = SmallPassView(*arguments, largest_pass=largest_pass)
        if self.host.batch_loss and memory.access.loss is self.host.batch_loss:
            view = BatchLossView(*arguments, largest_pass=largest_pass, new_batch=batch)
        slots: list[int] = []
        while wanted := k - len(slots):  # A buffer with fewer than k items is drawn from again.
            try:
                chosen = chosen_slots(memory, wanted, view, self._streams.at("scoring", memory.contents.draws))
            except NoLabels:
                if self.dataset is None:
                    raise
                remedy = "use a replay_buffer" + ("" if memory.access.loss else ", or for a loss, replay_loss=")
                raise ReplayBenchError(f"this strategy needs stored class labels; {remedy}") from None
            if not len(chosen):
                raise ReplayBenchError(f"the strategy chose nothing when asked for {wanted} samples")
            slots += chosen.tolist()
        return slots

    def _memory_for_host(self) -> Memory:
        """A shallow copy that shares the contents and has this run's functions, so the user's buffer keeps its own."""
        host, held = self.host, self.buffer._memory
        memory = copy.copy(held)
        read = held.transform if self.dataset is None else self._collated
        memory.transform, memory.draw_suffix = lambda stored: host.prepare(read(stored)), f"/{host.rank}"
        # A user who gave the buffer forward= and no loss= wants the cross-entropy of those logits, not the host's loss.
        if not held.access.forward:
            loss = held.access.loss or host.item_losses or host.batch_loss
            memory.access = replace(held.access, forward=host.forward, loss=loss)
        return memory

    def _collated(self, rows: torch.Tensor) -> Any:
        with old_data.naming_old_rows():
            return self.host.collate(fetched(self.dataset, rows.tolist()))


def _source(rows: int | str | None) -> str:
    return "a replay_buffer" if rows is None else "a stream" if rows == "stream" else f"a replay_dataset of {rows} rows"


def checked_padding(pad: Mapping[Any, float] | None, side: Side | None) -> tuple[dict[Any, float], Side | None]:
    if side is not None:
        check_name("replay_pad_side", side, get_args(Side))
    return Padding.checked(pad, "right").values, side


def check_same_side(side: Side | None, held: Padding) -> None:
    if held and side not in (None, held.side):
        raise ReplayBenchError(
            f"batches are padded on the {side}, but the replay_buffer on the {held.side}; "
            "give both the same side, with replay_pad_side= and ReplayBuffer(pad_side=...)"
        )
