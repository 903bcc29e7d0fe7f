"""Runs an operator's formulas on a framework's arrays: widen, compute, narrow."""

import math
from collections.abc import Callable, Mapping

from normkit._core import chain as chains
from normkit._core.problem import Tape
from normkit._core.slots import FLOAT_DTYPES, Array, Arrays, Namespace
from normkit._ops.chained import AFFINE, Chained
from normkit._ops.operator import Operator


def widened(xp: Namespace, op: Operator, arrays: Arrays) -> dict[str, Array]:
    dtype = op.compute_dtype(xp.dtype_name(arrays["x"]))
    return {
        name: xp.cast(array, dtype if xp.dtype_name(array) in FLOAT_DTYPES else "int64")
        for name, array in arrays.items()
    }


def results(xp: Namespace, op: Operator, arrays: Arrays, out_dtype: str) -> dict[str, Array]:
    """The results by name. Running statistics are updated."""
    dtype, wide = xp.dtype_name(arrays["x"]), widened(xp, op, arrays)
    chain = op.chain(arrays, dtype)
    if any(size == 0 for size in arrays["x"].shape):  # Every array still gets its zero gradient.
        y = wide["x"] + sum(xp.cast_like(a.sum() * 0, wide["x"]) for a in wide.values())
        found = dict.fromkeys(("y", chain.stores or "y"), y)
    else:
        found = op.formula(xp, wide, chain)
    for name in op.updated(arrays):
        if name in found:
            xp.assign(arrays[name], found.pop(name))
    return narrowed(xp, found, dtype, out_dtype)


def narrowed(xp: Namespace, found: Arrays, dtype: str, out_dtype: str) -> dict[str, Array]:
    return {name: xp.cast(y, out_dtype if name == "y" else dtype) for name, y in found.items()}


def around(
    xp: Namespace, op: Chained, arrays: Arrays, dtype: str, norm: Callable[[Arrays], Array]
) -> dict[str, Array]:
    """The results, given a framework's own operator for the norm with its weight and bias."""
    chain, read = op.chain(arrays, dtype), op.reader(xp, arrays)
    h = chains.forward(xp, chain.before, arrays["x"], read)
    own = 0
    while own < len(chain.after) and set(chain.after[own].inputs) & set(AFFINE):
        own += 1
    later = chains.inputs_of(chain.after[own:])
    z = norm({name: array for name, array in arrays.items() if name not in later} | {"x": h})
    y = chains.forward(xp, chain.after[own:], z, read)
    return {"y": y} | ({chain.stores: h} if chain.stores else {})


def gradients(xp: Namespace, op: Operator, named: Arrays, tape: Tape) -> Mapping[str, Array]:
    """As `Call.backward`, in primitives that can be differentiated or batched."""
    wide = widened(xp, op, named)
    if math.prod(named["x"].shape) == 0:
        found: dict[str, Array] = {
            name: wide[name if name in wide else "dy"] * 0 for name in ("x", *tape.computed)
        }
    else:
        found = op.gradient_formula(xp, wide, tape)
    if "dtotal" in wide:
        found["x"] = found["x"] + wide["dtotal"]
    for name in set(found) & set(named):
        found[name] = xp.cast_like(found[name].reshape(named[name].shape), named[name])
    sources = {"dx": found["x"], "dy": named["dy"]}
    return found | {name: sources[source] for name, source in tape.shared.items()}
