"""Runs the shared checks on Paddle's tensors, and words their errors in Paddle's argument names."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import paddle
from paddle import Tensor

from normkit._core.slots import ArraySpec
from normkit._ops import checks
from normkit._ops.checks import ArgumentError
from normkit._ops.operator import Attributes, Operator
from normkit.paddle._operators.dtypes import dtype_name
from normkit.paddle._operators.policy import POLICIES

_DATA_FORMATS = ("NC", "NCL", "NCHW", "NCDHW", "NLC", "NHWC", "NDHWC")
_USUAL_NAMES = {"eps": "epsilon", "axis": "dim"}


@contextmanager
def argument_errors(function: str, names: Mapping[str, str] = {}) -> Iterator[None]:
    """Turns a check's `ArgumentError` into the `ValueError` or `TypeError` that users see."""
    try:
        yield
    except ArgumentError as error:
        unusual = POLICIES[function].argument_names if function in POLICIES else {}
        raise error.as_error(function, {**_USUAL_NAMES, **unusual, **names}) from None


def channel_axis(function: str, data_format: str) -> int:
    if not isinstance(data_format, str) or data_format not in _DATA_FORMATS:
        with argument_errors(function):
            checks.choice("data_format", data_format, _DATA_FORMATS)
    return 1 if data_format[1] == "C" else -1


def describe(name: str, tensor: object) -> ArraySpec:
    if not isinstance(tensor, Tensor | paddle.pir.Value):
        raise ArgumentError(name, f"is a {type(tensor).__name__}", "a tensor", wrong_type=True)
    if not paddle.in_dynamic_mode():  # A graph's values have no device yet.
        return ArraySpec(tuple(tensor.shape), dtype_name(tensor.dtype), "the graph")
    if tensor.is_sparse():
        raise ArgumentError(name, "is sparse", "a dense tensor", wrong_type=True)
    return ArraySpec(tuple(tensor.shape), dtype_name(tensor.dtype), str(tensor.place))


def check(
    record: type[Operator],
    arrays: Mapping[str, Tensor],
    attributes: Attributes,
    out_dtype: object = None,
    inplace: object = False,
) -> tuple[Operator, str]:
    """Returns the checked operator, and its result's dtype."""
    with argument_errors(record.name, record.argument_names):
        specs = {name: describe(name, tensor) for name, tensor in arrays.items()}
        if "activation" in attributes:
            attributes = {**attributes, "slope_from_right": True}
        op = record.check(specs, **attributes)
        wanted = None if out_dtype is None else dtype_name(out_dtype)
        dtype = checks.result(specs["x"], wanted, inplace)
        if paddle.in_dynamic_mode():
            written = list(op.updated(arrays))
            if inplace:
                written.append("x")
            for name in written:
                checks.distinct_elements(name, arrays[name].shape, arrays[name].strides)
        elif inplace:
            raise ArgumentError("inplace", "is True", "False in a static graph")
        if inplace and paddle.is_grad_enabled():
            for name, tensor in arrays.items():
                if not tensor.stop_gradient:
                    raise ArgumentError("inplace", "is True", f"False: {name} needs a gradient")
    return op, dtype
