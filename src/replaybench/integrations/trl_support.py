"""What TRL's trainers need beyond a plain Trainer. TRL has no public hooks for this, so its private names are here."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from replaybench.errors import ReplayBenchError
from replaybench.integrations.host import is_stream

OLD_DATA = "replay_dataset"  # TRL prepares the old data as an evaluation set of this name.


def prepares_data(trainer: Any, settings: Any) -> bool:
    is_trl = any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)
    return is_trl and not (getattr(settings, "dataset_kwargs", None) or {}).get("skip_prepare_dataset")


def init_with_old_data(trainer: Any, init: Callable[..., None], keywords: dict[str, Any], old: Any) -> Any:
    """Returns the old data, prepared. TRL prepares every evaluation set, so it is passed as one and then taken back."""
    users_sets = keywords.pop("eval_dataset", None)
    named = {} if users_sets is None else users_sets if isinstance(users_sets, dict) else {"eval": users_sets}
    init(eval_dataset=named | {OLD_DATA: _as_dataset(old)}, **keywords)
    sets = trainer.eval_dataset
    old = sets.pop(OLD_DATA)
    trainer.eval_dataset = sets if isinstance(users_sets, dict) else sets.get("eval")
    if not is_stream(old) and not len(old):
        raise ReplayBenchError("no row of replay_dataset is left after TRL has prepared it; raise max_length")
    return old


def _as_dataset(rows: Any) -> Any:
    """TRL prepares only the data sets of the datasets library."""
    from datasets import Dataset, IterableDataset  # type: ignore[import-untyped]

    if isinstance(rows, Dataset | IterableDataset):
        return rows
    if is_stream(rows):
        return IterableDataset.from_generator(lambda: iter(rows))
    rows = [rows[row] for row in range(len(rows))]
    if not all(isinstance(row, Mapping) and row.keys() == rows[0].keys() for row in rows):
        raise ReplayBenchError("the rows of replay_dataset must be dicts that all have the same keys")
    return Dataset.from_list([dict(row) for row in rows])


def prepared(trainer: Any, prepare: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Calls TRL's `prepare`. The old data is packed like the new, but its own form decides what is masked."""
    call = inspect.signature(prepare).bind(*arguments, **keywords)
    if call.arguments.get("dataset_name") != OLD_DATA or "packing" not in call.arguments:
        return prepare(*arguments, **keywords)
    settings = call.arguments["args"]
    call.arguments["packing"] = settings.packing
    # TRL sets this from the new data's form. It has no effect on rows without a prompt.
    with patch.object(trainer, "completion_only_loss", settings.completion_only_loss is not False):
        return prepare(*call.args, **call.kwargs)


@contextmanager
def masking_by_form(trainer: Any, row: Any) -> Iterator[None]:
    """For a collator that masks prompts itself, as TRL's does for images."""
    is_left_to_form = getattr(trainer.args, "completion_only_loss", False) is None
    with ExitStack() as changes:
        if is_left_to_form and hasattr(trainer.data_collator, "completion_only_loss") and isinstance(row, Mapping):
            has_prompt = "completion" in row or "completion_mask" in row
            changes.enter_context(patch.object(trainer.data_collator, "completion_only_loss", has_prompt))
        yield


@contextmanager
def metrics_unchanged(trainer: Any) -> Iterator[None]:
    """TRL's compute_loss adds every batch to the accuracies, rewards and token counts that it logs."""
    with ExitStack() as changes:
        if isinstance(metrics := vars(trainer).get("_metrics"), Mapping):
            changes.enter_context(patch.object(trainer, "_metrics", copy.deepcopy(metrics)))
        if "_total_train_tokens" in vars(trainer):
            changes.enter_context(patch.object(trainer, "_total_train_tokens", 0))
        yield
