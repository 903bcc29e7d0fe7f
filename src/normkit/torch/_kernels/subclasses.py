"""Tensor subclasses that only carry metadata, such as MONAI's, take the kernels and keep it."""

from collections.abc import Callable

import torch
from torch import Tensor

from normkit._ops.operator import Operator
from normkit.torch._kernels import routes
from normkit.torch._operators import fallback
from normkit.torch._operators.aliases import Results, Tensors

# For an operator and classes, this says whether PyTorch gave them what it gives plain tensors.
_verdicts: dict[tuple[str, frozenset[type]], bool] = {}


def only_carry_metadata(op: Operator, arrays: Tensors) -> bool:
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
        _verdicts[op.name, classes] = _same_as_plain(op, arrays, plain)
    return _verdicts[op.name, classes]


def call(op: Operator, arrays: Tensors, run: Callable[[Tensors], Results]) -> Results:
    """Calls `run` through `__torch_function__`, which hands the metadata on to the result."""

    def function(*tensors: Tensor) -> Results:
        plain = _plain(dict(zip(arrays, tensors, strict=True)))
        found = run(plain)
        return tensors[0] if found is plain["x"] else found

    function.__name__ = op.name
    tensors = tuple(arrays.values())
    if not torch.overrides.has_torch_function(tensors):
        return function(*tensors)
    return torch.overrides.handle_torch_function(function, tensors, *tensors)


@torch.no_grad()
def _same_as_plain(op: Operator, arrays: Tensors, plain: Tensors) -> bool:
    found, expected = _by_pytorch(op, arrays), _by_pytorch(op, plain)
    if not isinstance(found, Tensor) or found.shape != expected.shape:
        return False
    return torch.equal(found.as_subclass(Tensor).nan_to_num(), expected.nan_to_num())


def _by_pytorch(op: Operator, arrays: Tensors) -> Tensor:
    copies = {name: arrays[name].clone() for name in op.updated(arrays)}
    return fallback.native(op, {**arrays, **copies}, arrays["x"].dtype, None)["y"]


def _plain(arrays: Tensors) -> Tensors:
    return {n: t if type(t) in routes.PLAIN else t.as_subclass(Tensor) for n, t in arrays.items()}
