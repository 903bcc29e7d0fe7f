"""Checks a call's arguments, and words the errors as PyTorch's users expect them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from normkit._core.slots import FLOAT_DTYPES, Arrays, ArraySpec
from normkit._ops import checks
from normkit._ops.checks import Refusal
from normkit._ops.operator import Operator

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in FLOAT_DTYPES}
_NAMES = {"x": "input", "axis": "dim", "max_norm": "maxnorm"}
_OWN_NAMES = {"instance_norm": {"training": "use_input_stats"}}


class ArgumentValueError(ValueError, RuntimeError):
    """PyTorch raises RuntimeError for the same mistakes, and its users catch that."""


class ArgumentTypeError(TypeError, RuntimeError):
    pass


def error(refusal: Refusal, function: str, names: Mapping[str, str] = {}) -> Exception:
    kind = ArgumentTypeError if refusal.wrong_type else ArgumentValueError
    return kind(refusal.message(function, {**_NAMES, **_OWN_NAMES.get(function, {}), **names}))


@contextmanager
def refusals(function: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise error(refusal, function) from None


def describe(name: str, tensor: Any) -> ArraySpec:
    if not isinstance(tensor, Tensor):
        raise Refusal(name, f"is a {type(tensor).__name__}", "a tensor", wrong_type=True)
    if tensor.layout != torch.strided or tensor.is_nested:
        found = "is nested" if tensor.is_nested else f"has layout {tensor.layout}"
        raise Refusal(name, found, "a dense tensor", wrong_type=True)
    return ArraySpec(tuple(tensor.shape), dtype_name(tensor.dtype), str(tensor.device))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe_all(arrays: Arrays) -> dict[str, ArraySpec]:
    return {name: describe(name, tensor) for name, tensor in arrays.items()}


def check(record: Any, arrays: Arrays, attributes: Sequence[Any]) -> Operator:
    try:
        op: Operator = record.check(describe_all(arrays), *attributes)
    except Refusal as refusal:
        raise error(refusal, record.name, record.argument_names) from None
    return op


def check_result(op: Operator, arrays: Arrays, out_dtype: Any, inplace: Any) -> None:
    """The result's dtype, and what will be written in place."""
    try:
        if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
            raise Refusal("out_dtype", f"is {out_dtype!r}", "a torch.dtype", wrong_type=True)
        name = None if out_dtype is None else dtype_name(out_dtype)
        checks.result(describe("x", arrays["x"]), name, inplace)
        if not torch.compiler.is_compiling():  # Comparing strides would fix dynamic sizes.
            for written in (*op.updated(arrays), *["x"] * bool(inplace)):
                checks.distinct_elements(written, arrays[written].shape, arrays[written].stride())
    except Refusal as refusal:
        raise error(refusal, op.name) from None


def check_overwriting(op: Operator, arrays: Arrays) -> None:
    """What depends on the modes that are on, and so is checked on every call."""
    if torch.is_grad_enabled():
        for name, tensor in arrays.items():
            if tensor is not None and tensor.requires_grad:
                needy = _NAMES.get(name, name)
                raise error(
                    Refusal("inplace", "is True", f"False: {needy} needs a gradient"), op.name
                )
    is_eager = not torch.compiler.is_compiling()
    if is_eager and arrays["x"].is_inference() and not torch.is_inference_mode_enabled():
        expected = "False for an inference tensor outside inference mode"
        raise error(Refusal("inplace", "is True", expected), op.name)
