"""Bound calls as nodes of Paddle's autograd graph."""

from typing import Any

from normkit._core.call import Call
from normkit._core.slots import Arrays
from normkit._ops.operator import Operator
from normkit.paddle import _fallback
from normkit.paddle._memory import Tensor
from normkit.paddle._nodes import attach


def record(op: Operator, call: Call, arrays: Arrays) -> Tensor:
    named, problem = call.forward(arrays), call.problem
    tape, statistics = problem.tape, named["statistics"]
    trained = {n: t for n, t in arrays.items() if not t.stop_gradient and op.slots[n].trained}
    if "total" in named:  # The sum is a node of its own, and the norm's input.
        names = "x", *(name for name, source in tape.shared.items() if source == "dx")
        terms = {name: trained.pop(name) for name in names if name in trained}
        if terms:
            trained["x"] = named["total"] = _sum_of(named["total"], terms, call.memory)
    kept = dict(zip(tape.kept, call.kept(named), strict=True))
    versions = [tensor.inplace_version for tensor in kept.values()]
    dtypes = {name: tensor.dtype for name, tensor in trained.items()}

    def backward(dy: Tensor, needs_graph: bool) -> Arrays:
        if [tensor.inplace_version for tensor in kept.values()] != versions:
            raise RuntimeError(f"{op.name}: an input was modified in place after the call")
        given = {**kept, "dy": dy, "statistics": statistics}
        if needs_graph and problem.size:
            found = _fallback.gradients(op, given, tape)
        else:
            found = call.backward(given, "x" in dtypes)
        return {
            name: _own(found[name], dtype, name in tape.shared, needs_graph)
            for name, dtype in dtypes.items()
        }

    y = attach(named["y"], trained, backward, call.memory) if trained else named["y"]
    return (y, named["total"]) if "total" in named else y


def _sum_of(total: Tensor, terms: Arrays, memory: Any) -> Tensor:
    dtypes = {name: tensor.dtype for name, tensor in terms.items()}

    def backward(dy: Tensor, needs_graph: bool) -> Arrays:
        return {name: _own(dy, dtype, name != "x", needs_graph) for name, dtype in dtypes.items()}

    return attach(total, terms, backward, memory)


def _own(gradient: Tensor, dtype: Any, is_shared: bool, needs_graph: bool) -> Tensor:
    """Paddle accumulates in place, so no two gradients may share memory."""
    if gradient.dtype is dtype and not is_shared:
        return gradient
    source = gradient if needs_graph else gradient.detach()
    return source.clone() if source.dtype is dtype else source.astype(dtype)
