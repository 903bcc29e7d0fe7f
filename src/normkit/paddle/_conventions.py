"""Paddle's tensors and argument names, for the shared checks."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import paddle

from normkit._core.activations import ACTIVATIONS
from normkit._core.slots import Arrays, ArraySpec
from normkit._ops import checks
from normkit._ops.checks import Refusal
from normkit._ops.operator import Operator
from normkit.paddle._memory import dtype_name
from normkit.paddle._policy import POLICIES

_DATA_FORMATS = ("NC", "NCL", "NCHW", "NCDHW", "NLC", "NHWC", "NDHWC")


@contextmanager
def refusals(function: str, names: Mapping[str, str] = {}) -> Iterator[None]:
    """Turn a check's refusal into the error that users see."""
    try:
        yield
    except Refusal as refusal:
        own = POLICIES[function].names if function in POLICIES else {}
        raise refusal.as_error(
            function, {"eps": "epsilon", "axis": "dim", **own, **names}
        ) from None


def channel_axis(function: str, data_format: Any) -> int:
    if not isinstance(data_format, str) or data_format not in _DATA_FORMATS:
        with refusals(function):
            checks.choice("data_format", data_format, _DATA_FORMATS)
    return 1 if data_format[1] == "C" else -1


def describe(name: str, tensor: Any) -> ArraySpec:
    if not isinstance(tensor, paddle.Tensor | paddle.pir.Value):
        raise Refusal(name, f"is a {type(tensor).__name__}", "a tensor", wrong_type=True)
    if not paddle.in_dynamic_mode():  # A graph's values have no device yet.
        return ArraySpec(tuple(tensor.shape), dtype_name(tensor.dtype), "the graph")
    if tensor.is_sparse():
        raise Refusal(name, "is sparse", "a dense tensor", wrong_type=True)
    return ArraySpec(tuple(tensor.shape), dtype_name(tensor.dtype), str(tensor.place))


def describe_all(arrays: Arrays) -> dict[str, ArraySpec]:
    return {name: describe(name, tensor) for name, tensor in arrays.items()}


def check(
    record: Any, arrays: Arrays, attributes: Sequence[Any], out_dtype: Any, inplace: Any
) -> tuple[Operator, str]:
    """The operator, and its result's dtype."""
    with refusals(record.name, record.argument_names):
        specs = describe_all(arrays)
        op = record.check(specs, *attributes)
        dtype = checks.result(
            specs["x"], None if out_dtype is None else dtype_name(out_dtype), inplace
        )
        if inplace and not paddle.in_dynamic_mode():
            raise Refusal("inplace", "is True", "False in a static graph")
        for name in (*op.updated(arrays), *["x"] * inplace) if paddle.in_dynamic_mode() else ():
            checks.distinct_elements(name, arrays[name].shape, arrays[name].strides)
    activation = getattr(op, "activation", None)
    if isinstance(activation, tuple) and (name := ACTIVATIONS[activation[0]].from_right or ""):
        op = dataclasses.replace(op, activation=(name, activation[1]))  # as Paddle's own at a kink
    return op, dtype


def check_overwriting(function: str, arrays: Arrays) -> None:
    with refusals(function):
        for name, tensor in arrays.items():
            if paddle.is_grad_enabled() and not tensor.stop_gradient:
                raise Refusal("inplace", "is True", f"False: {name} needs a gradient")
