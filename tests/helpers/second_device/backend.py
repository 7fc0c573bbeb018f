"""Importing this registers the second device as PyTorch's PrivateUse1 backend.

An operator checks its arguments' devices as CUDA would, and then runs the CPU's kernel on the same memory.

Attributes:
    module: What ``torch.cuda`` is for CUDA. A test may replace its functions, such as ``mem_get_info``.
    waits: For each time that a GPU would have made the host wait, the line of the package and the reason.
    copies: The size in bytes of each copy between the host and the device.
"""

import sys
import types
from contextlib import nullcontext
from functools import cache, partial

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.helpers.second_device.memory import (
    CPU,
    as_device_tensor,
    as_host_tensor,
    device_storage,
    host_storage,
    point_at,
    with_cpu_kernel,
)

NAME = "standin"
_MEMORY_BYTES = 16 * 10**9
_TAKE_CPU_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
_WAITING_OPERATORS = {
    "_local_scalar_dense",
    "_unique2",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "unique_consecutive",
}
# These are CUDA's rules of autocast, for the operators that language models use.
_AUTOCAST_TO_16_BITS = (
    "linear matmul mm bmm addmm baddbmm addbmm mv addmv einsum conv1d conv2d scaled_dot_product_attention"
)
_AUTOCAST_TO_FLOAT32 = (
    "exp expm1 log log1p log2 log10 reciprocal rsqrt pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus "
    "layer_norm group_norm rms_norm cosine_similarity nll_loss mse_loss kl_div logsumexp cdist softmax.int "
    "log_softmax.int sum sum.dim_IntList prod cumsum cumprod linalg_vector_norm"
)

aten = torch.ops.aten
waits = []
copies = []
_generator = torch.Generator()

module = types.ModuleType(f"torch.{NAME}")
vars(module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    is_bf16_supported=lambda including_emulation=True: True,
    _is_in_bad_fork=lambda: False,
    device_count=lambda: 1,
    current_device=lambda: 0,
    set_device=lambda device: None,
    device=lambda device: nullcontext(),
    synchronize=lambda device=None: _wait("synchronize"),
    manual_seed_all=_generator.manual_seed,
    get_rng_state=lambda device=None: _generator.get_state(),
    set_rng_state=lambda state, device=None: _generator.set_state(state),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    mem_get_info=lambda device=None: (_MEMORY_BYTES, _MEMORY_BYTES),
    memory_reserved=lambda device=None: 0,
    memory_allocated=lambda device=None: 0,
)
_setup_privateuseone_for_python_backend(NAME, module)
DEVICE = torch.device(NAME, 0)


def _wait(reason):
    frame = sys._getframe(1)
    while frame and not frame.f_globals.get("__name__", "").startswith("lightning_lora"):
        frame = frame.f_back
    place = f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "(a backward pass, or Lightning)"
    waits.append(f"{place} {reason}")


def _tensors_in(value):
    return [part for part in (value if isinstance(value, list | tuple) else [value]) if isinstance(part, torch.Tensor)]


@cache
def _signature(operator):
    """Return an operator's name and its arguments' names: all, those that it writes, and the tensors."""
    arguments = operator._schema.arguments
    name = operator._schema.name.partition("::")[2]
    written = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    tensors = [argument.name for argument in arguments if str(argument.type) == "Tensor"]
    takes_numbers = torch._C._should_allow_numbers_as_tensors(name)
    return name, [argument.name for argument in arguments], written, [] if takes_numbers else tensors


def _check(operator, arguments):
    """Raise where CUDA would, and note where it would wait. A CPU's scalars and indices are accepted, as there."""
    name, _, written, _ = _signature(operator)
    for key, value in arguments.items():
        is_index = name in _TAKE_CPU_INDICES and key == "indices"
        is_indexed = name in _TAKE_CPU_INDICES and key == "self"
        for tensor in _tensors_in(value):
            is_scalar = tensor.ndim == 0 and key not in written and not is_indexed
            if tensor.is_cpu and not (is_index or is_scalar or key == "batch_sizes"):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {key} of {operator} is on the CPU, and others "
                    f"are on {DEVICE}."
                )
            if is_index and (tensor.is_cpu or tensor.dtype == torch.bool):
                _wait("indices from the host" if tensor.is_cpu else "mask")
    if name in _WAITING_OPERATORS:
        _wait("item" if name == "_local_scalar_dense" else name)
    if arguments.get("generator") is not None:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu', in {operator}.")


def _run(operator, *args, **kwargs):
    """Run any operator with the CPU's kernel."""
    _, names, written, tensor_names = _signature(operator)
    arguments = dict(zip(names, args, strict=False)) | kwargs
    _check(operator, arguments)
    twins = {id(tensor): as_host_tensor(tensor) for value in arguments.values() for tensor in _tensors_in(value)}
    originals = {id(twins[id(tensor)]): tensor for value in arguments.values() for tensor in _tensors_in(value)}

    def on_host(value):
        if isinstance(value, list | tuple):
            return [on_host(part) for part in value]
        return CPU if isinstance(value, torch.device) else twins.get(id(value), value)

    lowered = {key: on_host(value) for key, value in arguments.items()}
    if "generator" in names:
        lowered["generator"] = _generator
    for key in tensor_names:  # A wrapped number arrives as a Python number, which few operators take back.
        if isinstance(number := lowered.get(key), int | float):
            lowered[key] = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None, device=CPU)

    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
        results = operator(**lowered)
        for tensor in (tensor for key in written for tensor in _tensors_in(arguments.get(key))):
            if twins[id(tensor)].shape != tensor.shape:  # The operator has resized its output.
                point_at(tensor, twins[id(tensor)])
        return tree_map_only(
            torch.Tensor, lambda part: originals[id(part)] if id(part) in originals else as_device_tensor(part), results
        )


def _empty(size, *, dtype=None, memory_format=None, **_options):
    return as_device_tensor(torch.empty(size, dtype=dtype, memory_format=memory_format, device=CPU))


def _empty_strided(size, stride, *, dtype=None, **_options):
    return as_device_tensor(torch.empty_strided(size, stride, dtype=dtype, device=CPU))


def _copy_from(source, target, non_blocking=False):
    if source.is_cpu != target.is_cpu and source.numel():
        copies.append(source.nbytes)
        if target.is_cpu:
            _wait("to host")
        elif not (non_blocking and source.is_pinned()):
            _wait("from pageable memory")
    with torch._C._AutoDispatchBelowADInplaceOrView():
        as_host_tensor(target).copy_(as_host_tensor(source))
    return target


def _resize(tensor, size, *, memory_format=None):
    if list(tensor.shape) == list(size):
        return tensor
    grown = torch.empty(size, dtype=tensor.dtype, memory_format=memory_format, device=CPU)
    kept = min(grown.numel(), tensor.numel())
    grown.as_strided([kept], [1]).copy_(as_host_tensor(tensor).flatten()[:kept])
    return point_at(tensor, grown)


def _autocast(operator, dtype, *args, **kwargs):
    def cast(tensor):
        is_eligible = not tensor.is_cpu and tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype or torch.get_autocast_dtype(NAME)) if is_eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch.DispatchKey.AutocastPrivateUse1)):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return operator(*args, **kwargs)


def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _register_operators():
    """Register the kernels, and return the libraries, which have to stay alive."""
    everything = torch.library.Library("_", "IMPL")
    everything.fallback(_run, "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

    library = torch.library.Library("aten", "IMPL")
    own = {"empty.memory_format": _empty, "empty_strided": _empty_strided, "_copy_from": _copy_from, "resize_": _resize}
    for name, kernel in own.items():
        library.impl(name, kernel, "PrivateUse1")
    views = "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to"
    setters = "set_.source_Storage set_.source_Storage_storage_offset set_.source_Tensor"
    for operator in map(_operator, f"{views} {setters}".split()):
        library.impl(operator, partial(with_cpu_kernel, operator), "PrivateUse1")
    # These have a generic form that is slow, or that is not the CPU's and CUDA's.
    for operator in map(_operator, ["native_layer_norm", "convolution", "convolution_backward"]):
        library.impl(operator, partial(_run, operator), "PrivateUse1")
    for names, dtype in ((_AUTOCAST_TO_16_BITS, None), (_AUTOCAST_TO_FLOAT32, torch.float32)):
        for operator in map(_operator, names.split()):
            library.impl(operator, partial(_autocast, operator, dtype), "AutocastPrivateUse1")
    return everything, library


def _apply(network, change, recurse=True, usual=torch.nn.Module._apply):
    """Move a module so that each parameter stays the same object, as on CUDA, unless a live graph holds it."""
    for swaps in (True, False):
        torch.__future__.set_swap_module_params_on_conversion(swaps)
        try:
            return usual(network, change, recurse)
        except RuntimeError as error:
            if not swaps or "Couldn't swap" not in str(error):
                raise
    return None


def _pin_memory(tensor, device=None):
    if tensor.is_pinned():
        return tensor
    pinned = tensor.clone()
    pinned.is_marked_as_pinned = True
    return pinned


# PyTorch would ask for allocators in the next few, which Python cannot register.
def _clone_storage(storage, usual=torch.UntypedStorage.clone):
    return device_storage(usual(host_storage(storage))) if storage.device.type == NAME else usual(storage)


def _storage_to_cpu(storage, usual=torch.UntypedStorage.cpu):
    return host_storage(storage).clone() if storage.device.type == NAME else usual(storage)


_libraries = _register_operators()
torch.nn.Module._apply = _apply
torch.Tensor.pin_memory = _pin_memory
torch.Tensor.is_pinned = lambda tensor, device=None: hasattr(tensor, "is_marked_as_pinned")
torch.UntypedStorage.clone = _clone_storage
torch.UntypedStorage.cpu = _storage_to_cpu
torch.serialization.register_package(
    0, lambda storage: None, lambda storage, place: device_storage(storage) if place.startswith(NAME) else None
)
