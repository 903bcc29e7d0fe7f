"""Turns a user's arguments into plain arrays, and runs the shared checks on them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from normkit._core.slots import CHANNELS, POSITIONS, ArraySpec, as_float
from normkit._ops import checks
from normkit._ops.checks import ArgumentError
from normkit._ops.keywords import unpack_modulation
from normkit._ops.operator import Attributes, Operator
from normkit.numpy._memory import Array

Given = Mapping[str, ArrayLike | None]
"""`Given` holds a call's arrays by name, as the user gave them. An absent one is None."""

_Operator = TypeVar("_Operator", bound=Operator)


@contextmanager
def argument_errors(function: str, names: Mapping[str, str] = {}) -> Iterator[None]:
    """Turns a check's `ArgumentError` into the `ValueError` or `TypeError` that users see."""
    try:
        yield
    except ArgumentError as error:
        raise error.as_error(function, names) from None


def describe(array: Array) -> ArraySpec:
    return ArraySpec(array.shape, array.dtype.name, "cpu")


def modulation_arrays(
    function: str, modulation: Sequence[ArrayLike] | None
) -> dict[str, ArrayLike]:
    """Returns the modulation's pair as the arrays "scale" and "shift"."""
    if modulation is None:
        return {}
    with argument_errors(function):
        return unpack_modulation(modulation)


def require_writable(name: str, array: object) -> None:
    if not isinstance(array, np.ndarray):
        found = f"is a {type(array).__name__}"
        raise ArgumentError(name, found, "an array to update in place", wrong_type=True)
    if not array.flags.writeable:
        raise ArgumentError(name, "is read-only", "an array to update in place")
    checks.distinct_elements(name, array.shape, array.strides, array.itemsize)


def as_arrays(record: type[Operator], given: Given) -> dict[str, Array]:
    """Returns the arguments that are not None, as plain arrays."""
    arrays: dict[str, Array] = {}
    for name, array in given.items():
        if type(array) is np.ndarray:
            arrays[name] = array
        elif array is not None:
            with argument_errors(record.name, record.argument_names):
                arrays[name] = as_array(name, array)
    return arrays


def as_array(name: str, array: ArrayLike) -> Array:
    if isinstance(array, np.ma.MaskedArray):
        expected = "a plain array: fill it, or use `lengths` for padding"
        raise ArgumentError(name, "is a masked array", expected, wrong_type=True)
    return np.asarray(array)


def check(
    record: type[_Operator], arrays: Mapping[str, Array], attributes: Attributes
) -> _Operator:
    specs = {name: describe(array) for name, array in arrays.items()}
    if "x" in specs:
        dtype = as_float(specs["x"].dtype)
        for name, spec in specs.items():
            # NumPy makes float64 by default, and kernels read a parameter of any float dtype.
            is_parameter = record.slot_for(name).role in (CHANNELS, POSITIONS)
            if name == "x" or (is_parameter and spec.dtype == "float64"):
                specs[name] = spec._replace(dtype=dtype)
    with argument_errors(record.name, record.argument_names):
        return record.check(specs, **attributes)


def result_dtype(
    function: str, x: Array | None, out: Array | None, out_dtype: DTypeLike | None
) -> str | None:
    """Returns the name of the dtype that the caller asks for by `out` or `out_dtype`, if any."""
    if x is None or (out is None and out_dtype is None):
        return None
    with argument_errors(function):
        try:
            name = None if out_dtype is None else np.dtype(out_dtype).name
        except TypeError:
            name = repr(out_dtype)  # The check below reports this name.
        checks.result(describe(x), name, inplace=False)
        if out is None:
            return name
        require_writable("out", out)
        spec = checks.float_array("out", describe(as_array("out", out)))
        checks.beside("out", spec, describe(x), x.shape)
        if name not in (None, spec.dtype):
            found = f"has dtype {out.dtype}"
            raise ArgumentError("out", found, f"out_dtype, {name}", wrong_type=True)
        return spec.dtype
