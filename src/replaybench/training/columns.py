"""The tensors that a loss stores with each item."""

from collections.abc import Mapping

from torch import Tensor

from replaybench.errors import ReplayBenchError
from replaybench.methods.base import Batch, Loss
from replaybench.selection.arrays import Array
from replaybench.training.inputs import in_drawn_order, in_stored_order
from replaybench.training.network import Network, described


class StoredColumns:
    """They stay on the device, by slot. A spare last row takes the items that are dropped."""

    def __init__(self, network: Network, loss: Loss, room: int) -> None:
        self._network, self._loss, self._room = network, loss, room
        self.are_wanted = loss.overrides("store")
        self._tensors: dict[str, Tensor] = {}

    def write(self, slots: Array, batch: Batch) -> None:
        with self._network.cost.watching(), self._network.blame("loss"):
            columns = self._loss.hook("store")(batch)
        self._check(columns, len(batch))
        for name, values in columns.items():
            values = in_stored_order(batch, values.detach()) if name == "logits" else values.detach()
            if name not in self._tensors:
                self._tensors[name] = values.new_zeros((self._room + 1, *values.shape[1:]), device=batch.x.device)
            self._tensors[name][self._network.inputs.on_device(slots)] = values.to(batch.x.device)

    def read(self, batch: Batch) -> dict[str, Tensor]:
        columns = {name: tensor[self._network.inputs.on_device(batch.slots)] for name, tensor in self._tensors.items()}
        return columns | ({"logits": in_drawn_order(batch, columns["logits"])} if "logits" in columns else {})

    def tensors(self) -> list[Tensor]:
        return [tensor[:-1] for tensor in self._tensors.values()]

    def state(self, size: int) -> dict[str, Tensor]:
        return {name: tensor[:size].clone() for name, tensor in self._tensors.items()}

    def load(self, state: dict[str, Tensor]) -> None:
        for name, values in state.items():
            self._tensors[name] = values.new_zeros((self._room + 1, *values.shape[1:]), device=self._network.device)
            self._tensors[name][: len(values)] = values

    def _check(self, columns: object, n: int) -> None:
        must = f"the loss {self._network.spec.loss} must store"
        if not isinstance(columns, Mapping):
            raise ReplayBenchError(f"{must} a dict of tensors, not {described(columns)}")
        if self._tensors and columns.keys() != self._tensors.keys():
            raise ReplayBenchError(f"{must} the same names each time: {list(self._tensors)}, not {list(columns)}")
        for name, values in columns.items():
            if not isinstance(values, Tensor) or values.shape[:1] != (n,):
                raise ReplayBenchError(f"{must} {name!r} as a tensor with {n} rows, not {described(values)}")
            if (held := self._tensors.get(name)) is not None and (held.shape[1:], held.dtype) != (
                values.shape[1:],
                values.dtype,
            ):
                raise ReplayBenchError(f"{must} {name!r} in the same shape and type each time")
