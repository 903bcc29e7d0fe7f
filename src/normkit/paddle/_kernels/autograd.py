"""Runs a bound call, and gives its result a backward pass. `nodes.py` puts that into the graph."""

from collections.abc import Mapping
from typing import cast

import paddle
from paddle import Tensor

from normkit.paddle._kernels.memory import PaddleMemory
from normkit.paddle._kernels.nodes import attach
from normkit.paddle._kernels.planning import PaddleCall
from normkit.paddle._operators import fallback


def forward(call: PaddleCall, arrays: Mapping[str, Tensor]) -> Tensor | tuple[Tensor, Tensor]:
    named = call.forward(arrays)
    op, problem = call.op, call.problem
    memory = cast(PaddleMemory, call.memory)
    backward_plan = problem.backward_plan
    trained = {n: t for n, t in arrays.items() if not t.stop_gradient and op.slots[n].trained}
    if "total" in named:  # The residual sum is a node of its own, and the norm's input.
        summed = backward_plan.by_input({"dx": named["total"]})
        terms = {name: trained.pop(name) for name in summed if name in trained}
        if terms:
            trained["x"] = named["total"] = _attach_sum(named["total"], terms, memory)

    # The closure must not hold `named`, which would keep the result alive.
    statistics = named["statistics"]
    kept = dict(zip(backward_plan.kept, call.kept(named), strict=True))
    versions = [tensor.inplace_version for tensor in kept.values()]
    addresses = [*map(memory.address, kept.values())]
    dtypes = {name: tensor.dtype for name, tensor in trained.items()}

    def backward(dy: Tensor, needs_graph: bool) -> dict[str, Tensor]:
        if [tensor.inplace_version for tensor in kept.values()] != versions:
            raise RuntimeError(f"{op.name}: an input was modified in place after the call")
        given = {**kept, "dy": dy, "statistics": statistics}
        gradients: Mapping[str, Tensor]
        if needs_graph and problem.size:
            gradients = fallback.gradients(op, given, backward_plan)
        else:
            # A cast of the model gives its tensors new memory, and leaves their versions.
            are_readable = (
                call.is_direct
                and [*map(memory.address, kept.values())] == addresses
                and memory.is_readable(dy, *problem.results["y"].form)
            )
            gradients = call.backward(given, "x" in dtypes, are_readable)
        return {
            name: unshared(gradients[name], dtype, name in backward_plan.shared, needs_graph)
            for name, dtype in dtypes.items()
        }

    y = attach(named["y"], trained, backward, memory) if trained else named["y"]
    return (y, named["total"]) if "total" in named else y


def _attach_sum(total: Tensor, terms: Mapping[str, Tensor], memory: PaddleMemory) -> Tensor:
    """Makes the sum an autograd node that passes its gradient to each term."""
    dtypes = {name: tensor.dtype for name, tensor in terms.items()}

    def backward(dy: Tensor, needs_graph: bool) -> dict[str, Tensor]:
        return {
            name: unshared(dy, dtype, name != "x", needs_graph) for name, dtype in dtypes.items()
        }

    return attach(total, terms, backward, memory)


def unshared(gradient: Tensor, dtype: paddle.dtype, is_shared: bool, needs_graph: bool) -> Tensor:
    """Casts the gradient to `dtype`. Paddle accumulates in place, so no two may share memory."""
    if gradient.dtype is dtype and not is_shared:
        return gradient
    source = gradient if needs_graph else gradient.detach()
    return source.clone() if source.dtype is dtype else source.astype(dtype)
