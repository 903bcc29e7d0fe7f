"""Recognizes tensors that are like some seen before, with one call into PyTorch's C++.

Reading each tensor's attributes from Python costs more than a small kernel.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from normkit._core.arrays import present
from normkit._core.picking import picker
from normkit.torch import _private
from normkit.torch._kernels import routes
from normkit.torch._kernels.memory import has_data
from normkit.torch._operators.aliases import OptionalTensors

Guard = Callable[[OptionalTensors], bool]
_Picker = Callable[[OptionalTensors], tuple[Tensor, ...]]

_STRIDED, _WIDEST_ITEM = torch.strided, 8


def guard_for(arrays: OptionalTensors) -> Guard:
    """Passes tensors that kernels can read just as they can these, and that take the same route.

    It does not look at the names for which `arrays` has None.
    """
    pick: _Picker = picker(present(arrays))  # type: ignore[assignment]
    return _native_guard(pick, arrays) or _python_guard(pick, arrays)


def _native_guard(pick: _Picker, arrays: OptionalTensors) -> Guard | None:
    """None if it would not pass these tensors: it refuses one that is given twice, or empty.

    It compares class, dtype, device, shape, strides, `requires_grad` and dispatch keys. Those
    tell of negated and wrapped tensors, and of the thread's transforms and tracer.
    """
    if _private.TensorGuards is None:
        return None
    sizes = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
    matches = _private.TensorGuards(*pick(arrays), **sizes).check

    def guard(candidates: OptionalTensors) -> bool:
        tensors = pick(candidates)
        for tensor in tensors:
            # `matches` ends the process on a tensor that has no strides.
            if tensor.is_nested or tensor.layout is not _STRIDED:
                return False
        if not matches(*tensors):
            return False
        for tensor in tensors:  # noqa: SIM110 (`all` takes twice as long)
            # `has_data`, without a call and for any dtype.
            if tensor.data_ptr() <= _WIDEST_ITEM * tensor.storage_offset():
                return False
        return True

    return guard if guard(arrays) else None


def _python_guard(pick: _Picker, arrays: OptionalTensors) -> Guard:
    def forms(tensors: Iterable[Tensor]) -> list[object]:
        return [
            (t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_neg(), has_data(t))
            for t in tensors
        ]

    known = forms(pick(arrays))
    return lambda candidates: (
        not _private.is_transformed()
        and routes.are_plain(pick(candidates))
        and forms(pick(candidates)) == known
    )
