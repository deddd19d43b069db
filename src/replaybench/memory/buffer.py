"""The replay buffer as users see it: checked arguments around a Memory."""

import os
from collections.abc import Callable, Hashable, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, TypeVar, cast, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from replaybench.errors import ReplayBenchError, check_name, check_type, shown, whole
from replaybench.memory import samples
from replaybench.memory.contents import GIVEN_ID
from replaybench.memory.drawing import Candidates
from replaybench.memory.folder import RecordFolder
from replaybench.memory.ids import IdSet, checked_ids
from replaybench.memory.memory import Memory, check_logits, loose_pool
from replaybench.memory.packed import PackedContents, empty_contents
from replaybench.memory.padding import Padding, Side
from replaybench.memory.policies import policy_of
from replaybench.part_state import UnsavableState, has_state, load_state, saved_state
from replaybench.selection import strategies
from replaybench.selection.access import Access
from replaybench.selection.isolation import Norm, outside_inference_mode
from replaybench.selection.pool import Pool
from replaybench.selection.scores import Score, checked_scores
from replaybench.selection.scores import loss as loss_score
from replaybench.selection.view import ModelView

Function = TypeVar("Function", bound=Callable[..., Any])


def all_or_nothing(method: Function) -> Function:
    """For a function whose first argument is a buffer. If it raises, even on Ctrl-C, the buffer is as it was before."""

    @wraps(method)
    def change(buffer: "ReplayBuffer", *arguments: Any, **keywords: Any) -> Any:
        with outside_inference_mode():
            return buffer._memory.journal.run(buffer._note_start, partial(method, buffer, *arguments, **keywords))

    return cast(Function, change)


@dataclass(frozen=True)
class Draw:
    """Replayed samples, with their slots and their ids: those given to `add`, or else positions in the stream."""

    samples: Any
    slots: np.ndarray
    ids: np.ndarray


class ReplayBuffer:
    """Stores samples from a stream, and chooses which of them to replay.

    A call that fails, or that Ctrl-C cuts short, changes the buffer wholly or not at all.

    Args:
        capacity: The most items to hold, or None for no limit.
        select: A strategy such as "entropy:hard", a score function, or a tuple of a function and suffixes.
        seed: Fixes what is kept and drawn. The buffer draws nothing from the global generators.
        candidates: How many random items a strategy chooses among, or "all".
        keep: reservoir, class-balanced, ring, herding, gss, or a score function whose highest items stay.
        scoring_norm: The batch-norm statistics used in scoring: running, batch or update.
        forward: `forward(model, samples)` gives logits. By default the model is called on the samples' inputs.
        features: A layer's name, or `features(model, samples)`. By default, the last linear layer's input.
        labels: The key or position of the labels in a batch, or `labels(samples)`.
        transform: Applied to samples on their way out, to the caller and to the model. Not applied to `incoming`.
        loss: `loss(model, samples)` gives one loss per item. By default, the cross-entropy of the logits.
        pad: For each key or position whose samples differ in length, the value that pads them.
        pad_side: The side on which batches are padded, coming in and going out.
        storage: A folder to keep the samples in. If it holds a saved buffer, this one carries on from there.
    """

    def __init__(
        self,
        capacity: int | None,
        select: strategies.Select = "random",
        *,
        seed: int = 0,
        candidates: Candidates | None = None,
        keep: str | Score = "reservoir",
        scoring_norm: Norm = "running",
        forward: Callable[[nn.Module, Any], Tensor] | None = None,
        features: str | Callable[[nn.Module, Any], Tensor] | None = None,
        labels: str | int | Callable[[Any], Tensor] | None = None,
        transform: Callable[[Any], Any] | None = None,
        loss: Callable[[nn.Module, Any], Tensor] | None = None,
        pad: Mapping[Any, float] | None = None,
        pad_side: Side = "right",
        storage: str | os.PathLike[str] | None = None,
    ) -> None:
        if loss is not None and not (callable(loss) and strategies.takes(loss, 2)):
            raise ReplayBenchError(f"loss must be a function of (model, samples), not {shown(loss)}")
        policy = policy_of(keep)
        check_name("scoring_norm", scoring_norm, get_args(Norm))
        for name, function in (("forward", forward), ("transform", transform)):
            check_type(name, function, Callable | None, "a function")
        check_type("features", features, str | Callable | None, "a layer's name or a function")
        check_type("labels", labels, Hashable | Callable, "a key, a position or a function")
        if capacity is None and keep != "reservoir":
            raise ReplayBenchError(f"an unbounded buffer keeps everything, so keep={policy.name!r} would do nothing")
        self._norm, self._checks_lists = scoring_norm, True
        self._memory = Memory(
            None if capacity is None else whole("capacity", capacity, 1),
            strategies.parse(select),
            whole("seed", seed, 0),
            candidates if candidates is None or str(candidates) == "all" else whole("candidates", candidates, 1),
            policy,
            Access(forward, features, labels, loss),
            transform or (lambda batch: batch),
        )
        self._part_states()  # This refuses a state that cannot be saved now, rather than after training.
        padding, folder = Padding.checked(pad, pad_side), None if storage is None else RecordFolder(storage)
        self._memory.contents = empty_contents(self._memory.contents, padding, folder)
        if folder:
            try:
                self._open(folder)
            except BaseException:
                folder.close()  # Otherwise the traceback's reference to the folder would keep it locked.
                raise

    def __len__(self) -> int:
        self._memory.journal.undo_unfinished()
        return len(self._memory)

    @all_or_nothing
    def add(
        self,
        batch: Any,
        *,
        task: int = 0,
        model: nn.Module | None = None,
        logits: Tensor | None = None,
        uses: int = 1,
        ids: Any = None,
        scores: Any = None,
    ) -> None:
        """Offers a batch to the buffer, whose storage policy decides which samples stay.

        A cached strategy takes `scores`, or scores the batch from `logits` or `model`, or else at the next `sample`.

        Args:
            batch: A tensor, or nested tuples, lists and dicts of tensors, with a row for each sample.
            task: The number of the task that the samples belong to.
            model: The model, for a cached strategy or for a storage policy that needs it.
            logits: The batch's logits from your own pass, for a cached strategy.
            uses: How often the samples have been trained on. `min-replays` counts from here.
            ids: An integer for each sample. A sample whose id has been offered before is skipped.
            scores: A number for each sample, such as its loss, for a cached strategy.
        """
        memory, task, uses, given = self._memory, whole("task", task, 0), whole("uses", uses, 0), {}
        if memory.contents.seen and (ids is not None) != memory.contents.takes_ids:
            raise ReplayBenchError(
                "give ids= with every batch or with none, since a sample without one has its position"
            )
        if isinstance(batch, list) and not memory.contents.tensors and self._checks_lists:
            self._check_list(batch, ids, scores, logits)
        if ids is None and not memory.contents.seen:
            # This buffer will identify samples by position, so ids removed before the first batch no longer apply.
            memory.contents.removed = IdSet()
        if ids is not None or scores is not None:
            structure, tensors = memory.contents.unpack(batch)
            n = len(tensors[0])
            given = {} if scores is None else self._given_scores(scores, logits, n)
        if ids is not None:
            given[GIVEN_ID] = ids = checked_ids(ids)
            if len(ids) != n:
                raise ReplayBenchError(f"ids= gives {len(ids)} ids for {n} samples")
            if logits is not None:
                check_logits(logits, n)
            new = memory.first_offers(ids)
            batch, logits = samples.read(structure, tensors, new), None if logits is None else logits[new]
            given = {name: values[new] for name, values in given.items()}
        has_source = model is not None or (logits is not None and self._scores_from_logits())
        can_score = has_source and scores is None and "incoming" not in memory.strategy.needs
        if ids is None or len(new):
            memory.add(batch, self._view(model), task, uses, logits, can_score, given)
        if ids is not None:
            memory.contents.add_ids(memory.contents.offered, given[GIVEN_ID])

    def remove(self, ids: Any) -> int:
        """Delete these samples, and never store them again. Returns how many were held. A folder is saved."""
        count = self._remove_and_save(checked_ids(ids))
        self._wipe_if_due()
        return count

    def sample(
        self,
        k: int,
        model: nn.Module | None = None,
        *,
        incoming: Any = None,
        optimizer: Optimizer | None = None,
        exclude_task: int | None = None,
    ) -> Any:
        """Chooses samples to replay. The buffer must not be empty.

        Args:
            k: How many samples to choose.
            model: The model, for a strategy that scores with it.
            incoming: The new batch. Only the forms of `mir` and `aser` need it.
            optimizer: The model's optimiser. Only the forms of `mir` need it.
            exclude_task: Leave out this task's samples.

        Returns:
            Up to k samples, in the structure in which they were added.
        """
        return self.draw(k, model, incoming=incoming, optimizer=optimizer, exclude_task=exclude_task).samples

    @all_or_nothing
    def draw(
        self,
        k: int,
        model: nn.Module | None = None,
        *,
        incoming: Any = None,
        optimizer: Optimizer | None = None,
        exclude_task: int | None = None,
    ) -> Draw:
        """As `sample`, with what `update` needs. Given the model, a cached strategy rescores what it drew."""
        if not len(self):
            raise ReplayBenchError("the buffer is empty; check len(buffer) before sampling")
        view = self._view(model, incoming, optimizer)
        excluded = None if exclude_task is None else whole("exclude_task", exclude_task, 0)
        pool = self._memory.propose(whole("k", k, 0), view, excluded)
        # The caller gets a separate copy, since the model may change its input in place while scoring.
        draw = Draw(pool[:].samples, pool.slots, self._memory.contents.ids_of(pool.slots))
        if model is not None:
            self._memory.rescore(pool, view)
        self._memory.record(pool)
        return draw

    @all_or_nothing
    def update(self, draw: Draw, logits: Tensor | None = None, *, scores: Any = None) -> None:
        """Refresh a draw's cached scores from your own pass: its logits, or its losses. Replaced items are skipped."""
        if not isinstance(draw, Draw):
            raise ReplayBenchError("update takes the result of draw(), not that of sample()")
        held = draw.slots < len(self)
        held[held] = self._memory.contents.ids_of(draw.slots[held]) == draw.ids[held]
        pool, strategy = self._memory.stored(draw.slots[held]), self._memory.strategy
        if scores is not None:
            for name, values in self._given_scores(scores, logits, len(held)).items():
                if len(pool):
                    pool.set_column(name, values[held])
            return
        if logits is None:
            raise ReplayBenchError("update needs the draw's logits, or its losses as scores=...")
        check_logits(logits, len(held))
        if strategy.cached_score and not self._scores_from_logits():
            remedy = "scores=... to update()" if strategy.cached_score is loss_score else "model=... to draw()"
            raise ReplayBenchError(f"{strategy.name} cannot be scored from logits alone; pass {remedy}")
        self._memory.rescore(pool, self._view(None), logits[torch.from_numpy(held)])

    def samples(self) -> Any:
        """A copy of everything held. This does not count as replay."""
        if not len(self):
            raise ReplayBenchError("the buffer is empty")
        return self._memory.stored().samples

    def state_dict(self) -> dict[str, Any]:
        """Plain data, which torch.load reads with weights_only=True. With a folder, it saves that and refers to it."""
        state = self._saved_state()
        self._wipe_if_due()
        return state

    def save(self) -> None:
        """Write the buffer's state to its folder, which then reopens in this state even if the process is killed."""
        if not self._memory.contents.folder:
            raise ReplayBenchError("save() needs ReplayBuffer(storage=FOLDER); otherwise save the state_dict()")
        self.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the items, the counters and the random stream. A refused state leaves the buffer as it was.

        What this buffer has removed stays removed.
        """
        check_type("state", state, Mapping, "a dict")
        self._load_and_save(state)
        self._wipe_if_due()

    # Saving and loading

    def _open(self, folder: RecordFolder) -> None:
        try:
            if (state := folder.last_save()) is not None:
                self._load(state)
        except ReplayBenchError as error:
            raise ReplayBenchError(f"cannot open {folder.index}: {error}") from error
        folder.take_as_saved(self._places(), self._memory.contents.seen)
        folder.wipe_if_due()

    @all_or_nothing
    def _saved_state(self) -> dict[str, Any]:
        state = self._memory.state() | self._part_states()
        if folder := self._memory.contents.folder:
            folder.save(state, self._places())
        return state

    @all_or_nothing
    def _remove_and_save(self, ids: np.ndarray) -> int:
        count = self._memory.remove(ids)
        self._save_for_wipe()
        return count

    @all_or_nothing
    def _load_and_save(self, state: Mapping[str, Any]) -> None:
        folder, seen = self._memory.contents.folder, state.get("seen")
        if folder and isinstance(seen, int) and seen < folder.seen:
            raise ReplayBenchError(
                f"{folder.path} has been saved since this state, and loading it would undo that; "
                "carry on from the folder as it opens, or use a new one"
            )
        self._load(state)
        self._save_for_wipe()  # The state may have held removed samples.

    def _save_for_wipe(self) -> None:
        if folder := self._memory.contents.folder:
            folder.plan_wipe()
            self._saved_state()

    def _wipe_if_due(self) -> None:
        """Overwrites removed samples on disk. That cannot be undone, so it waits until the removal has succeeded.

        If it is interrupted, the next save finishes it.
        """
        if folder := self._memory.contents.folder:
            folder.wipe_if_due()

    @outside_inference_mode()
    def _load(self, state: Mapping[str, Any]) -> None:
        self._memory.load(state)
        for setting, part in self._stateful_parts().items():
            if setting == "keep" or state["select"] == self._memory.strategy.name:
                self._memory.journal.note(partial(_give_back_state, part, saved_state(part)))
                load_state(part, state.get(f"{setting} state"))

    def _part_states(self) -> dict[str, Any]:
        states = {}
        for setting, part in self._stateful_parts().items():
            try:
                states[f"{setting} state"] = saved_state(part)
            except UnsavableState as reason:
                raise ReplayBenchError(f"the function given as {setting}= has state, but {reason}") from reason
        return states

    def _note_start(self) -> None:
        memory = self._memory
        if folder := memory.contents.folder:
            # Notes are undone in reverse, so this runs last.
            memory.journal.note(lambda: folder.reclaim(self._places()))
        memory.journal.note_attributes(memory)
        memory.journal.note_attributes(memory.contents)

    def _places(self) -> np.ndarray:
        assert isinstance(self._memory.contents, PackedContents)
        return self._memory.contents.places

    # Checking arguments

    def _check_list(self, batch: list[Any], *one_for_each: Any) -> None:
        counts = [len(each) for each in one_for_each if isinstance(each, Sized) and getattr(each, "shape", None) != ()]
        named = [self._memory.access.labels, *self._memory.contents.padding.values]
        if samples.may_be_rows(batch, counts) and not any(isinstance(position, int) for position in named):
            raise ReplayBenchError(
                f"this list of {len(batch)} may hold single samples or the parts of one batch; "
                f"if samples, {samples.COLLATE}, and if parts, pass tuple(batch)"
            )

    def _scores_from_logits(self) -> bool:
        strategy = self._memory.strategy
        return not (
            strategy.needs & {"features", "incoming"} or (self._memory.access.loss and strategy.score is loss_score)
        )

    def _given_scores(self, scores: Any, logits: Tensor | None, n: int) -> dict[str, np.ndarray]:
        strategy, values = self._memory.strategy, checked_scores(scores, n, "scores= must give")
        if logits is not None:
            raise ReplayBenchError("give logits or scores, not both")
        if not np.isfinite(values).all():
            raise ReplayBenchError("scores= holds NaN or infinity")
        if strategy.cached_score not in (None, loss_score) and "anything" not in strategy.needs:
            raise ReplayBenchError(f"{strategy.name} does not rank by loss, so it takes logits and not scores=")
        return {"score": values} if strategy.cached_score else {}

    def _stateful_parts(self) -> dict[str, Any]:
        parts = {"select": self._memory.strategy.score, "keep": self._memory.policy.rule}
        return {setting: part for setting, part in parts.items() if has_state(part)}

    def _view(self, model: nn.Module | None, incoming: Any = None, optimizer: Optimizer | None = None) -> ModelView:
        if model is not None:
            check_type("model", model, nn.Module, "an nn.Module")
        if optimizer is not None:
            check_type("optimizer", optimizer, Optimizer, "a torch.optim.Optimizer")
        new = None if incoming is None else lambda: self._incoming_pool(incoming)
        return ModelView(model, self._memory.access, self._norm, new, optimizer)

    def _incoming_pool(self, incoming: Any) -> Pool:
        if self._checks_lists and not isinstance(self._memory.contents.structure, list | tuple):
            samples.may_be_rows(incoming)
        pool = loose_pool(incoming, self._memory.access, self._memory.contents.padding)
        if not len(pool):
            raise ReplayBenchError("incoming holds no samples")
        return pool


def _give_back_state(part: Any, state: Any) -> None:
    with suppress(Exception):  # A part that cannot load its own state must not keep the buffer from being restored.
        load_state(part, state)
