"""From NumPy arguments to a bound call and its pullback."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import numpy as np

from normkit import _cpu
from normkit._core import cache, layout
from normkit._core.call import Call, Named
from normkit._core.problem import Tape
from normkit._core.slots import CHANNELS, POSITIONS, Arrays, ArraySpec
from normkit._ops import checks, formulas
from normkit._ops.chained import unpack_modulation
from normkit._ops.checks import Refusal
from normkit._ops.lowering import lower, make_tape
from normkit._ops.moments import check_length_values
from normkit.numpy import _primitives
from normkit.numpy._memory import DTYPES, Array, NumpyMemory

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Gradients(tuple[Any, ...]):
    """One for each positional array. Those of keyword arguments are attributes."""

    modulation: tuple[Array, Array] | None = None
    offset: Array | None = None
    shortcut: Array | None = None
    gate: Array | None = None
    weight: Array | None = None
    bias: Array | None = None


Pullback = Callable[..., Gradients]


def result_of(
    vjp: Callable[_Arguments, tuple[_Result, Pullback]], doc: str
) -> Callable[_Arguments, _Result]:
    """The function of the same arguments that gives the result alone."""

    @functools.wraps(vjp, assigned=())
    def function(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        return vjp(*arguments, **keywords)[0]

    function.__name__ = function.__qualname__ = vjp.__name__.removesuffix("_vjp")
    function.__doc__ = doc
    return function


@contextmanager
def refusals(function: str, names: Mapping[str, str] = {}) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise refusal.as_error(function, names) from None


def describe(array: Any) -> ArraySpec:
    return ArraySpec(array.shape, array.dtype.name, "cpu")


def unpack(function: str, modulation: Any) -> dict[str, Any]:
    if modulation is None:
        return {}
    with refusals(function):
        return unpack_modulation(modulation)


def require_writable(name: str, array: Any) -> None:
    if not isinstance(array, np.ndarray):
        found = f"is a {type(array).__name__}"
        raise Refusal(name, found, "an array to update in place", wrong_type=True)
    if not array.flags.writeable:
        raise Refusal(name, "is read-only", "an array to update in place")
    checks.distinct_elements(name, array.shape, array.strides, array.itemsize)


def as_arrays(record: Any, arguments: Arrays) -> Named:
    """Those that are present."""
    arrays = {}
    for name, array in arguments.items():
        if type(array) is np.ndarray:
            arrays[name] = array
        elif array is not None:
            with refusals(record.name, record.argument_names):
                arrays[name] = _plain(name, array)
    return arrays


def _plain(name: str, array: Any) -> Array:
    if isinstance(array, np.ma.MaskedArray):
        expected = "a plain array: fill it, or use `lengths` for padding"
        raise Refusal(name, "is a masked array", expected, wrong_type=True)
    return np.asarray(array)


def check(record: Any, arrays: Arrays, attributes: Sequence[Any]) -> Any:
    specs = {name: describe(array) for name, array in arrays.items()}
    for name, spec in specs.items():  # NumPy makes float64 by default, and kernels read any float.
        if (
            "x" in specs
            and record.slots[name].role in (CHANNELS, POSITIONS)
            and spec.dtype == "float64"
        ):
            specs[name] = spec._replace(dtype=specs["x"].dtype)
    with refusals(record.name, record.argument_names):
        return record.check(specs, *attributes)


def result_dtype(function: str, x: Any, out: Any, out_dtype: Any) -> str | None:
    """The name of the dtype that the caller asks for, if any."""
    if x is None or (out is None and out_dtype is None):
        return None
    with refusals(function):
        try:
            name = None if out_dtype is None else np.dtype(out_dtype).name
        except TypeError:
            name = repr(out_dtype)
        checks.result(describe(x), name, False)
        if out is None:
            return name
        require_writable("out", out)
        checks.beside(
            "out", checks.float_array("out", describe(_plain("out", out))), describe(x), x.shape
        )
        if name not in (None, out.dtype.name):
            raise Refusal("out", f"has dtype {out.dtype}", f"out_dtype, {name}", wrong_type=True)
        return str(out.dtype.name)


def call_for(
    record: Any, arrays: Arrays, attributes: Sequence[Any], out_dtype: str | None
) -> tuple[Any, Call | None]:
    """The checked operator, and its call unless kernels do not cover it."""
    layouts = [(name, a.shape, a.dtype, a.strides, a.flags.aligned) for name, a in arrays.items()]
    entries = cache.entries_for(NumpyMemory, record, out_dtype, *layouts, *attributes)
    if not entries:
        op, x, call = check(record, arrays, attributes), arrays["x"], None
        if op.has_kernels:
            specs, memory = {name: describe(a) for name, a in arrays.items()}, NumpyMemory()
            strides = memory.strides(x)
            result = layout.memory_order(x.shape, strides), out_dtype or x.dtype.name
            # Nothing would tell a pullback that the caller has changed the result.
            problem = lower(op, specs, strides, *result, may_keep_result=False)
            call = Call(problem, memory, _cpu, arrays)
        entries.append((op, call))
    return entries[0]


def vjp(
    record: Any,
    arguments: Arrays,
    positional: Sequence[str],
    attributes: Sequence[Any],
    out: Any = None,
    out_dtype: Any = None,
) -> tuple[Any, Pullback]:
    """`positional` names the arrays whose gradients make up the pullback's tuple."""
    arrays = as_arrays(record, arguments)
    dtype = result_dtype(record.name, arrays.get("x"), out, out_dtype)
    op, call = call_for(record, arrays, attributes, dtype)
    if call is None:
        return _by_formula(op, arrays, positional, out, dtype or arrays["x"].dtype.name)
    if "lengths" in arrays or call.problem.updated:
        with refusals(op.name):
            if "lengths" in arrays:
                check_length_values(arrays["lengths"].tolist(), arrays["x"].shape, op.channel_axis)
            for name in call.problem.updated:
                require_writable(name, arguments[name])
    named = call.forward(arrays, out if out is None else np.asarray(out))
    backward = functools.partial(call.backward, needs_dx=True)
    pullback = pullback_of(op, named, call.problem.tape, positional, backward, out)
    return call.results(named) if out is None else out, pullback


def _by_formula(
    op: Any, arrays: Named, positional: Sequence[str], out: Any, dtype: str
) -> tuple[Any, Pullback]:
    x = arrays["x"]
    y = np.empty_like(x, DTYPES[dtype]) if out is None else out
    with np.errstate(all="ignore"):
        y[...] = formulas.results(_primitives, op, arrays, dtype)["y"]
    tape = make_tape(op, arrays, op.chain(arrays, x.dtype.name), may_keep_result=False)

    @np.errstate(all="ignore")
    def backward(named: Named) -> Arrays:
        return formulas.gradients(_primitives, op, named, tape)

    return y, pullback_of(op, arrays, tape, positional, backward, out)


def pullback_of(
    op: Any,
    named: Arrays,
    tape: Tape,
    positional: Sequence[str],
    backward: Callable[[Named], Arrays],
    out: Any,
) -> Pullback:
    def pullback(dy: Any, dtotal: Any = None) -> Gradients:
        read = {name: named[source] for name, source in tape.kept.items()}
        with refusals(op.name):
            if out is not None and any(np.may_share_memory(out, a) for a in read.values()):
                raise Refusal("out", "has overwritten an input", "other memory beside a pullback")
            if dtotal is not None and "total" not in named:
                raise Refusal("dtotal", "is given", "one gradient for one result", wrong_type=True)
            read["dy"] = _upstream("dy", dy, named["x"])
            read |= {} if dtotal is None else {"dtotal": _upstream("dtotal", dtotal, named["x"])}
        read |= {"statistics": named["statistics"]} if "statistics" in named else {}
        found = {  # A shared one is copied, so that updating one in place leaves the other.
            name: gradient.astype(DTYPES[named[name].dtype.name], copy=name in tape.shared)
            for name, gradient in backward(read).items()
        }
        gradients = Gradients([found.pop(name, None) for name in positional])
        if "scale" in found:
            gradients.modulation = found.pop("scale"), found.pop("shift")
        vars(gradients).update(found)
        return gradients

    return pullback


def _upstream(name: str, gradient: Any, x: Array) -> Array:
    array = _plain(name, gradient)
    checks.float_array(name, describe(array))
    if array.shape != x.shape:
        raise Refusal(name, f"has shape {array.shape}", f"the result's {x.shape}")
    return array
