"""Adding replayed rows to a batch, for Lightning, where a callback can change the batch but not the loss."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from replaybench.errors import ReplayBenchError
from replaybench.integrations import loaders
from replaybench.integrations.host import is_stream, some_rows
from replaybench.integrations.mixing import Mixer, check_same_side
from replaybench.integrations.old_data import naming_old_rows
from replaybench.integrations.storing import naming_replay_pad
from replaybench.memory import samples
from replaybench.memory.padding import Padding, Side


class Joiner:
    def __init__(self, mixer: Mixer, values: Mapping[Any, float], said: Side | None) -> None:
        """The side is the one that the user `said`, or else the one that the collator is seen to pad on."""
        held = mixer.buffer._memory.contents.padding
        padding, side = Padding(held.values | dict(values)), said
        for dataset, naming in ((mixer.host.new_dataset, nullcontext), (mixer.dataset, naming_old_rows)):
            if padding and not side and not is_stream(dataset):
                with mixer.separate_randomness("trying"), naming():
                    side = loaders.side_of_collator(mixer.host.collate, some_rows(dataset), padding)
        check_same_side(side, held)
        side = held.side if held else side
        self.padding = replace(padding, side=side or "right")
        self._side_is_said, self._side_is_unknown = bool(said), not side

    def joined(self, batch: Any, old: Any) -> Any:
        """The new rows, and then the replayed ones."""
        ours, theirs = (sorted(map(samples.name_of, samples.paths(samples.outline(each)))) for each in (batch, old))
        if ours != theirs:
            raise ReplayBenchError(f"a new batch has {', '.join(ours)}, but a replayed one {', '.join(theirs)}")
        self._check_side([batch, old])
        with naming_replay_pad():
            return self.padding.joined([batch, old])

    def _check_side(self, batches: list[Any]) -> None:
        if self._side_is_said or not self.padding:
            return
        sides = set(filter(None, map(loaders.side_of_mask, batches)))
        if other := sides - {self.padding.side}:
            raise ReplayBenchError(
                f"a batch is padded on the {other.pop()}, but replay pads on the {self.padding.side}; "
                "say the side with replay_pad_side="
            )
        if self._side_is_unknown and not sides:
            structure = samples.outline(batches[0])
            if len({tuple(part.shape[1:] for part in samples.leaves(batch, structure)) for batch in batches}) == 1:
                return
            raise ReplayBenchError(
                "batches differ in length, and nothing shows on which side to pad them; say it with replay_pad_side="
            )
        self._side_is_unknown = False
