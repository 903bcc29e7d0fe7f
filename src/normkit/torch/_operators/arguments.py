"""Checks a call's arguments, and words the errors as PyTorch's users expect them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from normkit._core.slots import FLOAT_DTYPES, ArraySpec
from normkit._ops import checks
from normkit._ops.checks import ArgumentError
from normkit._ops.operator import Attributes, Operator
from normkit.torch._operators.aliases import Tensors

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in FLOAT_DTYPES}
_NAMES = {"x": "input", "axis": "dim", "max_norm": "maxnorm"}
_OWN_NAMES = {"instance_norm": {"training": "use_input_stats"}}


class ArgumentValueError(ValueError, RuntimeError):
    """PyTorch raises RuntimeError for the same mistakes, and its users catch that."""


class ArgumentTypeError(TypeError, RuntimeError):
    pass


def error(argument_error: ArgumentError, function: str, names: Mapping[str, str] = {}) -> Exception:
    kind = ArgumentTypeError if argument_error.wrong_type else ArgumentValueError
    return kind(
        argument_error.message(function, {**_NAMES, **_OWN_NAMES.get(function, {}), **names})
    )


@contextmanager
def argument_errors(function: str) -> Iterator[None]:
    try:
        yield
    except ArgumentError as argument_error:
        raise error(argument_error, function) from None


def describe(name: str, tensor: object) -> ArraySpec:
    if not isinstance(tensor, Tensor):
        raise ArgumentError(name, f"is a {type(tensor).__name__}", "a tensor", wrong_type=True)
    if tensor.layout != torch.strided or tensor.is_nested:
        found = "is nested" if tensor.is_nested else f"has layout {tensor.layout}"
        raise ArgumentError(name, found, "a dense tensor", wrong_type=True)
    return ArraySpec(tuple(tensor.shape), dtype_name(tensor.dtype), str(tensor.device))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe_all(arrays: Tensors) -> dict[str, ArraySpec]:
    return {name: describe(name, tensor) for name, tensor in arrays.items()}


def check(record: type[Operator], arrays: Tensors, attributes: Attributes) -> Operator:
    try:
        return record.check(describe_all(arrays), **attributes)
    except ArgumentError as argument_error:
        raise error(argument_error, record.name, record.argument_names) from None


def check_result(
    op: Operator, arrays: Tensors, out_dtype: torch.dtype | None, inplace: bool
) -> None:
    """Checks the result's dtype, and the tensors that will be written in place."""
    try:
        if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
            raise ArgumentError("out_dtype", f"is {out_dtype!r}", "a torch.dtype", wrong_type=True)
        result_dtype = None if out_dtype is None else dtype_name(out_dtype)
        checks.result(describe("x", arrays["x"]), result_dtype, inplace)
        if not torch.compiler.is_compiling():  # Comparing strides would fix dynamic sizes.
            written = list(op.updated(arrays))
            if inplace:
                written.append("x")
            for name in written:
                checks.distinct_elements(name, arrays[name].shape, arrays[name].stride())
        if inplace:
            _check_overwriting(op, arrays)
    except ArgumentError as argument_error:
        raise error(argument_error, op.name) from None


def _check_overwriting(op: Operator, arrays: Tensors) -> None:
    if torch.is_grad_enabled():
        for slot, tensor in arrays.items():
            if tensor.requires_grad:
                expected = f"False: {_NAMES.get(slot, op.argument_for(slot))} needs a gradient"
                raise ArgumentError("inplace", "is True", expected)
    is_eager = not torch.compiler.is_compiling()
    if is_eager and arrays["x"].is_inference() and not torch.is_inference_mode_enabled():
        expected = "False for an inference tensor outside inference mode"
        raise ArgumentError("inplace", "is True", expected)
