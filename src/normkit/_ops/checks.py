"""Checks of single arguments, which all front ends share. They never see an array's data.

Each takes the argument's name for its message, and most return the value in a plain type.
"""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar, cast

import numpy

from normkit._core import expression
from normkit._core.activations import ACTIVATIONS, OFFERED, Choice
from normkit._core.fusion import MOST_OPERATIONS, NORMALIZED, NUMBERS, TENSORS, Fusion
from normkit._core.slots import FLOAT_DTYPES, ArraySpec

OptionT = TypeVar("OptionT", bound=str | None)


class ArgumentError(Exception):
    """A bad argument. A front end words it in its own argument names and exception classes."""

    def __init__(self, name: str, found: str, expected: str, wrong_type: bool = False) -> None:
        self.name = name
        self.found = found
        self.expected = expected
        self.wrong_type = wrong_type

    def message(self, function: str, names: Mapping[str, str]) -> str:
        return (
            f"{function}: {names.get(self.name, self.name)} {self.found}, expected {self.expected}"
        )

    def as_error(self, function: str, names: Mapping[str, str]) -> Exception:
        return (TypeError if self.wrong_type else ValueError)(self.message(function, names))


def integer(name: str, value: object, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentError(name, f"is {value!r}", "an integer", wrong_type=True)
    if minimum is not None and not minimum <= int(value) < 2**63:
        raise ArgumentError(name, f"is {value}", f"a 64-bit integer of at least {minimum}")
    return int(value)


def size(name: str, value: object) -> int:
    """Lets a compiler's symbolic size pass as it is, since making it an int would fix its value."""
    if type(value).__name__ == "SymInt":
        return cast("int", value)
    return integer(name, value, minimum=0)


def real(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentError(name, f"is {value!r}", "a number", wrong_type=True)
    try:
        return float(value)
    except OverflowError:
        raise ArgumentError(name, f"is {value}", "a number that fits in a float") from None


def finite(name: str, value: object, minimum: float = -math.inf) -> float:
    number = real(name, value)
    if not -math.inf < number < math.inf:
        raise ArgumentError(name, f"is {value}", "a finite number")
    if number < minimum:
        raise ArgumentError(name, f"is {value}", f"a number of at least {minimum}")
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | numpy.bool_):
        raise ArgumentError(name, f"is {value!r}", "True or False", wrong_type=True)
    return bool(value)


def exclusive(**arguments: object) -> None:
    """Requires that at most one of the arguments is given."""
    given = [name for name, value in arguments.items() if value is not None]
    if len(given) > 1:
        raise ArgumentError(given[1], "is given", f"None beside {given[0]}")


def choice(name: str, value: object, options: Collection[OptionT]) -> OptionT:
    is_text = value is None or isinstance(value, str)
    if not is_text or value not in options:
        expected = "one of " + ", ".join(repr(option) for option in options)
        raise ArgumentError(name, f"is {value!r}", expected, wrong_type=not is_text)
    return cast("OptionT", value)


def activation(value: object, offered: Collection[str] = OFFERED) -> Choice:
    """Takes None, a name, or a pair of a name and a number for an activation that has one."""
    if value is None:
        return None
    name, *given = value if isinstance(value, tuple | list) and value else [value]
    if isinstance(name, str) and name in offered:
        parameter = ACTIVATIONS[name].parameter
        if parameter and len(given) == 1:
            return name, finite(f"activation's {parameter}", given[0])
        if not parameter and not given:
            return name
    forms = [f"({n!r}, {p})" if (p := ACTIVATIONS[n].parameter) else repr(n) for n in OFFERED]
    expected = "one of None, " + ", ".join(forms)
    raise ArgumentError(
        "activation", f"is {value!r}", expected, wrong_type=not isinstance(name, str)
    )


def expressions(
    fusion: Fusion, arrays: Collection[str], numbers: Sequence[object], has_norm: bool
) -> None:
    """Requires that a kernel can hold the expressions, and that they read just what is given."""
    before, after, stores = fusion
    if (count := expression.operation_count(before, after)) > MOST_OPERATIONS:
        raise ArgumentError("expressions", f"have {count} operations", f"at most {MOST_OPERATIONS}")
    tensor_count = len([slot for slot in TENSORS if slot in arrays])
    given = {"x", *TENSORS[:tensor_count], *NUMBERS[: len(numbers)]}
    has_gaps = any(slot not in arrays for slot in TENSORS[:tensor_count])
    if set(fusion.operands) != given or has_gaps or len(numbers) > len(NUMBERS):
        found = f"read {sorted(fusion.operands)}"
        raise ArgumentError("expressions", found, f"the given operands, {sorted(given)}")
    reads_norm = expression.contains(after, NORMALIZED)
    if reads_norm != has_norm or expression.contains(before, NORMALIZED):
        expected = "the norm's result in `after`, and only where there is a norm"
        raise ArgumentError("expressions", f"are {fusion}", expected)
    if stores and not has_norm:
        raise ArgumentError("expressions", "have two results", "one without a norm")


def result(x: ArraySpec, out_dtype: str | None, inplace: object) -> str:
    """Returns the result's dtype."""
    if out_dtype is not None and out_dtype not in FLOAT_DTYPES:
        expected = "float16, bfloat16, float32 or float64"
        raise ArgumentError("out_dtype", f"is {out_dtype}", expected, wrong_type=True)
    if flag("inplace", inplace) and out_dtype not in (None, x.dtype):
        raise ArgumentError(
            "out_dtype", f"is {out_dtype}", f"the input's {x.dtype} beside inplace=True"
        )
    return out_dtype or x.dtype


def distinct_elements(
    name: str, shape: Sequence[int], strides: Sequence[int], item: int = 1
) -> None:
    """Requires of an array that will be written that each axis steps over all the faster ones."""
    span = item
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < span and 0 not in shape:
            found = f"has shape {tuple(shape)} and strides {tuple(strides)}"
            raise ArgumentError(
                name, found, "an array to write in place, whose elements do not overlap"
            )
        span += stride * (size - 1)


def axis(name: str, value: object, rank: int, first: int = 0) -> int:
    """Returns the axis counted from the front. It may not lie before `first`."""
    index = integer(name, value)
    if not (first <= index < rank or first - rank <= index < 0):
        expected = f"{first} to {rank - 1} or {first - rank} to -1 for an input of rank {rank}"
        raise ArgumentError(
            name, f"is {index}", expected if rank else "no axis for an input of rank 0"
        )
    return index % rank


def float_array(name: str, array: ArraySpec | None, lowest_rank: int = 0) -> ArraySpec:
    if array is None:
        raise ArgumentError(name, "is None", "an array", wrong_type=True)
    if array.dtype not in FLOAT_DTYPES:
        expected = "float16, bfloat16, float32 or float64"
        raise ArgumentError(name, f"has dtype {array.dtype}", expected, wrong_type=True)
    if len(array.shape) < lowest_rank:
        raise ArgumentError(name, f"has shape {array.shape}", f"at least {lowest_rank} dimensions")
    return array


def parameter(name: str, array: ArraySpec, x: ArraySpec, *shapes: tuple[int, ...]) -> None:
    """Requires one of the shapes, and the input's device and dtype, or float32 beside 16 bits."""
    beside(name, array, x, *shapes)
    dtypes = (x.dtype, "float32") if x.dtype in ("float16", "bfloat16") else (x.dtype,)
    if array.dtype not in dtypes:
        expected = f"{' or '.join(dtypes)} for a {x.dtype} input"
        raise ArgumentError(name, f"has dtype {array.dtype}", expected, wrong_type=True)


def beside(name: str, array: ArraySpec, x: ArraySpec, *shapes: tuple[int, ...]) -> None:
    """Requires one of the shapes, and the input's device."""
    if not any(matches(array.shape, shape) for shape in shapes):
        expected = " or ".join(dict.fromkeys(str(shape) for shape in shapes))
        raise ArgumentError(
            name, f"has shape {array.shape}", f"{expected} for an input of {x.shape}"
        )
    if array.device != x.device:
        raise ArgumentError(name, f"is on {array.device}", f"the input's device, {x.device}")


def matches(shape: Sequence[int], expected: Sequence[int]) -> bool:
    """A negative size is one that a static graph does not know yet, and matches any."""
    return len(shape) == len(expected) and all(
        size == wanted or size < 0 or wanted < 0
        for size, wanted in zip(shape, expected, strict=True)
    )
