"""A pretend GPU for a CPU build of torch. Importing this registers it for good, so only `trial.py` does.

Its tensors are ordinary ones on torch's spare backend, and their memory is the host's. Each operation applies CUDA's
rules on mixing devices, and then runs the CPU's kernel on the same memory.
It cannot show what CUDA's own kernels, streams or graphs would do.
"""

from functools import partial

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils import backend_registration

NAME = "card"
aten = torch.ops.aten

backend_registration._setup_privateuseone_for_python_backend(NAME)
getattr(torch, NAME).get_amp_supported_dtype = lambda: [torch.bfloat16]
torch.autograd.set_multithreading_enabled(False)  # The backend has no thread for backward passes.
# Module.to keeps each parameter's identity on CUDA, and so keeps tied weights tied. Here that takes this setting.
torch.__future__.set_swap_module_params_on_conversion(True)
CARD, HOST = torch.device(NAME, 0), torch.device("cpu")

_TAKE_HOST_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_FLOATS_ONLY = {aten.mm, aten.bmm, aten.addmm, aten.mv, aten.dot}


def is_on_card(value):
    return isinstance(value, Tensor) and value.device == CARD


def _storage_on_card(memory):
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), CARD, memory.nbytes())
    storage.memory = memory
    return storage


def _lay_out(tensor, storage, offset, shape, strides):
    """The kernels for other devices do this without touching memory, which is all that the card lacks."""
    aten.set_.source_Storage_storage_offset.redispatch(DispatchKeySet(DispatchKey.Meta), tensor, storage, 0, [0], [1])
    return aten.as_strided_.default.redispatch(DispatchKeySet(DispatchKey.CPU), tensor, shape, strides, offset)


def _layout_of(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _map(function, value):
    return type(value)(_map(function, part) for part in value) if type(value) in (list, tuple) else function(value)


class _Call:
    """One operation's tensors, each beside its twin on the host."""

    def __init__(self):
        self.twins = []

    def to_host(self, value):
        if isinstance(value, torch.Generator):
            raise RuntimeError("a generator on the CPU cannot draw for the card")
        if is_on_card(value):
            twin = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage().memory, *_layout_of(value))
            self.twins.append((twin, value))
            return twin
        return HOST if isinstance(value, torch.device) else value

    def to_card(self, value):
        """A result that is an argument stays that tensor, and a view shares its base's storage."""
        if not isinstance(value, Tensor):
            return value
        memory = value.untyped_storage()
        same = [tensor for twin, tensor in self.twins if twin is value]
        bases = [tensor.untyped_storage() for _, tensor in self.twins if tensor.untyped_storage().memory is memory]
        storage = bases[0] if bases and bases[0].data_ptr() == memory.data_ptr() else _storage_on_card(memory)
        tensor = same[0] if same else torch._C._acc.create_empty_tensor((0,), value.dtype)
        return _lay_out(tensor, storage, *_layout_of(value))


def _refuse_what_cuda_refuses(operation, arguments, keywords):
    checked = [*arguments, *keywords.values()]
    if operation.overloadpacket in _TAKE_HOST_INDICES:
        del checked[1]
    # A number on the host may be read, but not written to or indexed.
    is_first_a_place = operation._schema.is_mutable or operation.overloadpacket in _TAKE_HOST_INDICES
    for position, argument in enumerate(checked):
        for value in argument if type(argument) in (list, tuple) else [argument]:
            is_on_host = isinstance(value, Tensor) and not is_on_card(value)
            if is_on_host and (value.ndim or (is_first_a_place and position == 0)):
                raise RuntimeError(f"{operation} expects all tensors on one device, but found the card and the CPU")
    if operation.overloadpacket in _FLOATS_ONLY and not arguments[0].is_floating_point():
        raise RuntimeError(f"CUDA has no {operation} for {arguments[0].dtype}")


def _compute(operation, *arguments, **keywords):
    _refuse_what_cuda_refuses(operation, arguments, keywords)
    call = _Call()
    keywords = {key: _map(call.to_host, value) for key, value in keywords.items()}
    if operation._overloadname == "Tensor" and isinstance(arguments[-1], int | float):
        operation = operation.overloadpacket  # Torch hands over `x % 9` with a bare 9, which only another form takes.
    return _map(call.to_card, operation(*_map(call.to_host, arguments), **keywords))


def _copy(source, destination, non_blocking=False):
    call = _Call()
    call.to_host(destination).copy_(call.to_host(source))
    return destination


def _take_storage(tensor, storage, offset=0, shape=None, strides=()):
    shape = [storage.nbytes() // tensor.element_size()] if shape is None else shape
    return _lay_out(tensor, storage, offset, shape, strides or torch.empty(shape, device="meta").stride())


def _in_bfloat16(operation, *arguments):
    lowered = [value.bfloat16() if is_on_card(value) else value for value in arguments]
    with torch.autocast(NAME, enabled=False):
        return operation(*lowered)


def _kernels():
    """Torch builds the operations that are not listed here from those that are."""
    with_cpu_kernel = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    names = [name.removeprefix("aten::") for name in with_cpu_kernel if name.startswith("aten::")]
    kernels = {}
    for name in [*names, "convolution", "convolution_backward"]:
        packet, _, overload = name.partition(".")
        kernels[name] = partial(_compute, getattr(getattr(aten, packet), overload or "default"))
    return kernels | {
        "_copy_from": _copy,
        "set_.source_Storage": _take_storage,
        "set_.source_Storage_storage_offset": _take_storage,
    }


# Registrations last as long as their library does.
_operations, _all_operations = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
for _name, _kernel in _kernels().items():
    _operations.impl(_name, _kernel, "PrivateUse1")
_all_operations.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _name in ("linear", "conv2d", "addmm"):
    _operations.impl(_name, partial(_in_bfloat16, getattr(aten, _name).default), "AutocastPrivateUse1")


# Torch would ask the card's allocator for a copied or loaded storage, and there is none.
def _clone(storage, on_host=torch.UntypedStorage.clone):
    return _storage_on_card(storage.memory.clone()) if storage.device == CARD else on_host(storage)


def _loaded(storage, location):
    return _storage_on_card(storage) if location.startswith(NAME) else None


torch.UntypedStorage.clone = _clone
torch.serialization.register_package(1, tagger=lambda storage: None, deserializer=_loaded)
