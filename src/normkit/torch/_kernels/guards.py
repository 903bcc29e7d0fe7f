"""Recognizes tensors that are like some seen before, with one call into PyTorch's C++.

Reading each tensor's attributes from Python costs more than a small kernel. So a form holds only
what is quick to read, and a guard compares the rest.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from normkit.torch import _private
from normkit.torch._kernels.routes import PLAIN

Guard = Callable[..., bool]

_WIDEST_ITEM = 8


def form_of(arrays: Mapping[str, Any]) -> tuple[Hashable, ...] | None:
    """Returns the input's size and the names that have a tensor, if all tensors are plain ones.

    Only such tensors may be shown to a guard, which ends the process on one that has no strides.
    """
    names = []
    try:
        for name, tensor in arrays.items():
            if tensor is not None:
                if type(tensor) not in PLAIN or tensor.is_nested:
                    return None
                # If a tensor's storage has been freed, its offset serves as its address.
                if tensor.data_ptr() <= _WIDEST_ITEM * tensor.storage_offset() and tensor.numel():
                    return None
                names.append(name)
        return arrays["x"].numel(), *names
    except (RuntimeError, AttributeError):  # A tensor is sparse or wrapped, or the input is None.
        return None


def guard_for(tensors: Sequence[Tensor]) -> Guard:
    """Returns a test for tensors that kernels can read just as these, and that take the same route.

    PyTorch's guard compares class, dtype, device, shape, strides, `requires_grad` and dispatch
    keys. The keys tell of negated and wrapped tensors, and of the thread's transforms.
    """
    if _private.TensorGuards is not None:
        sizes = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
        matches: Guard = _private.TensorGuards(*tensors, **sizes).check
        if matches(*tensors):  # It refuses a tensor that is given twice.
            return matches
    known = _properties(tensors)
    return lambda *others: not _private.is_transformed() and _properties(others) == known


def guard_for_overwriting(tensors: Sequence[Tensor]) -> Guard:
    """Also tells an inference tensor from others, which dispatch keys do not below autograd."""
    matches, is_inference = guard_for(tensors), tensors[0].is_inference()
    return lambda *others: matches(*others) and others[0].is_inference() == is_inference


def _properties(tensors: Iterable[Tensor]) -> list[object]:
    return [(t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_neg()) for t in tensors]
