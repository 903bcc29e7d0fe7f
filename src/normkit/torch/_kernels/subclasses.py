"""Tensor subclasses that only carry metadata, such as MONAI's, take the kernels and keep it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normkit._core.slots import Arrays
from normkit._ops.operator import Operator
from normkit.torch._kernels import routes
from normkit.torch._operators import fallback

# By operator and classes: whether PyTorch's own operator gave them what it gives plain tensors.
_verdicts: dict[Any, bool] = {}


def only_carry_metadata(op: Operator, arrays: Arrays) -> bool:
    """A class can give any function a meaning of its own, and only calling that shows it."""
    classes = frozenset(type(tensor) for tensor in arrays.values())
    if torch.compiler.is_compiling() or any(
        cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ for cls in classes
    ):
        return False
    plain = _plain(arrays)
    if routes.choose(plain["x"], plain.values()) is not routes.KERNEL:
        return False
    if (op.name, classes) not in _verdicts:
        with torch.no_grad():
            theirs, usual = (_by_pytorch(op, each) for each in (arrays, plain))
        is_same = isinstance(theirs, Tensor) and theirs.shape == usual.shape
        found = theirs.as_subclass(Tensor) if is_same else None
        _verdicts[op.name, classes] = found is not None and torch.equal(
            found.nan_to_num(), usual.nan_to_num()
        )
    return _verdicts[op.name, classes]


def call(op: Operator, arrays: Arrays, run: Callable[[Arrays], Any]) -> Any:
    """Through the classes' `__torch_function__`, which hands their metadata on to the result."""

    def function(*tensors: Tensor) -> Any:
        plain = _plain(dict(zip(arrays, tensors, strict=True)))
        found = run(plain)
        return tensors[0] if found is plain["x"] else found

    function.__name__ = op.name
    tensors = tuple(arrays.values())
    if not torch.overrides.has_torch_function(tensors):
        return function(*tensors)
    return torch.overrides.handle_torch_function(function, tensors, *tensors)


def _by_pytorch(op: Operator, arrays: Arrays) -> Any:
    copies = {name: arrays[name].clone() for name in op.updated(arrays)}
    return fallback.native(op, {**arrays, **copies}, arrays["x"].dtype, None)["y"]


def _plain(arrays: Arrays) -> Arrays:
    return {n: t if type(t) in routes.PLAIN else t.as_subclass(Tensor) for n, t in arrays.items()}
