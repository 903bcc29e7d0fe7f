"""Chooses the way that a call goes. Each route's value says why, for `explain`."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from normkit._devices import BACKEND, why_gpu_unsupported
from normkit.torch._kernels.memory import TorchMemory
from normkit.torch._private import (
    constant,
    has_storage,
    has_tangents,
    is_tracing,
    is_transformed,
    may_have_modes,
    modes_take_custom_operators,
)

KERNEL = "kernel"
COMPILED = "custom operator: under torch.compile or selective checkpointing"
TRANSFORMED = "formula: under torch.func or forward mode"
UNCOVERED = "formula: no kernel for these arguments"
RECORDED = "PyTorch: being exported or traced"
SHARDED = "across ranks: a DTensor"
SUBCLASS = "PyTorch: a tensor subclass"
_KERNELS_ARE_OFF = "NORMKIT_BACKEND is framework"

PLAIN = (Tensor, torch.nn.Parameter)
_is_compiling = torch.compiler.is_compiling


@constant
def _is_exporting() -> bool:
    """Asks outside the trace, since PyTorch 2.11's compiler would always find this true."""
    return torch.compiler.is_exporting()


def choose(x: Tensor, tensors: Collection[Tensor]) -> str:
    if type(x).__name__ == "DTensor":  # Importing the class would take a second.
        return SHARDED
    if is_transformed() or has_tangents(tensors):
        return TRANSFORMED
    compiling = _is_compiling()
    has_modes = not compiling and may_have_modes()
    is_recorded = _is_exporting() if compiling else is_tracing()
    if is_recorded:
        return RECORDED
    if has_modes and not modes_take_custom_operators():
        return RECORDED
    if not are_plain(tensors, compiling):
        return SUBCLASS
    if reason := why_unsupported(x):
        return f"PyTorch: {reason}"
    return COMPILED if compiling or has_modes else KERNEL


def why_unsupported(x: Tensor) -> str | None:
    """Returns why there are no kernels for the tensor's device, or None if there are."""
    if x.is_cuda:
        return why_gpu_index_unsupported(x.device.index)
    if BACKEND == "framework":
        return _KERNELS_ARE_OFF
    return None if x.is_cpu else "no kernel for this device"


@constant
def why_gpu_index_unsupported(index: int) -> str | None:
    if BACKEND == "framework":
        return _KERNELS_ARE_OFF
    return why_gpu_unsupported(TorchMemory(torch.device("cuda", index)))


def is_traced() -> bool:
    """Returns whether a tracer or dispatch mode may be on. Neither sees a call by address."""
    return bool(may_have_modes()) or is_tracing()


def are_plain(tensors: Iterable[Tensor], compiling: bool = False) -> bool:
    """Returns whether all are plain dense tensors. A subclass may lack data, or alter operators."""
    for tensor in tensors:
        if type(tensor) not in PLAIN or tensor.is_nested or tensor.layout != torch.strided:
            return False
        if not (compiling or has_storage(tensor)):
            return False
    return True


def has_values(x: Tensor) -> bool:
    """Returns whether Python can read a CPU tensor, for which no tracer or transform stands in."""
    return choose(x, [x]) in (KERNEL, f"PyTorch: {why_unsupported(x)}")
