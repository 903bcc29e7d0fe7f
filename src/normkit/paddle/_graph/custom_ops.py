"""Puts a call into a graph as two Python operators, one for each pass."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, _C_ops
from paddle.base import framework

from normkit._core import expression
from normkit._cpu import pool
from normkit._ops.moments import check_length_values
from normkit._ops.operator import Operator
from normkit.paddle._graph import gradients
from normkit.paddle._kernels import autograd, planning, tracer
from normkit.paddle._kernels.memory import PaddleMemory
from normkit.paddle._operators import arguments
from normkit.paddle._operators.dtypes import DTYPES

Tensors = Mapping[str, Tensor]

_numbers = itertools.count()
# Static mode has no tracer, and tensors cannot be allocated without one.
_TRACER = framework._dygraph_tracer() or paddle.base.dygraph.tracer.Tracer()


class _Signature(NamedTuple):
    """All that an operator depends on beside its tensors, whose sizes may change."""

    op: Operator
    out_dtype: str
    inputs: tuple[str, ...]

    @property
    def results(self) -> tuple[str, ...]:
        return ("y", "total") if self.op.fusion(self.out_dtype).stores else ("y",)

    @property
    def outputs(self) -> tuple[str, ...]:
        return *self.results, *self.op.updated(self.inputs), "statistics"

    @property
    def kept(self) -> tuple[str, ...]:
        """The backward pass reads these arrays. A residual sum stands for its terms."""
        if "total" not in self.results:
            return *self.inputs, "statistics"
        terms = expression.operands(self.op.fusion(self.out_dtype).before)
        others = (name for name in self.inputs if name not in terms)
        return "total", *others, "statistics"


def results(op: Operator, arrays: Tensors, out_dtype: str) -> Tensors:
    """Adds the call to the graph that is being built."""
    signature = _Signature(op, out_dtype, tuple(arrays))
    found = _forward_operator(signature)(arrays)
    node = found["y"].get_defining_op()  # type: ignore[attr-defined]
    gradients.define(node.name(), functools.partial(_differentiate, signature))
    for value in found.values():
        value.stop_gradient = True  # The caller knows which results have gradients.
    # An operator that changed its inputs in secret could be run out of turn.
    for name in op.updated(arrays):
        paddle.assign(found[name], arrays[name])
    return {name: found[name] for name in signature.results}


def _differentiate(signature: _Signature, node: gradients.Backward) -> list[Tensor | None]:
    named = dict(zip(signature.outputs, node.outputs, strict=True))
    named |= dict(zip(signature.inputs, node.inputs, strict=True))
    named |= {f"d{name}": dy for name, dy in zip(signature.results, node.upstream, strict=False)}
    wanted = itertools.compress(signature.inputs, node.is_wanted)
    trained = tuple(name for name in wanted if signature.op.slots[name].trained)
    found = _backward_operator(signature, trained)(named) if trained else {}
    return [found.get(name) for name in signature.inputs]


# Paddle keeps an operator for good, so each is made once.
@functools.cache
def _forward_operator(signature: _Signature) -> Callable[[Tensors], Tensors]:
    op = signature.op
    updated = op.updated(signature.inputs)

    def describe(inputs: Tensors) -> Tensors:
        x = inputs["x"]
        y = _described(x.shape, DTYPES[signature.out_dtype])
        return {**inputs, "y": y, "total": x, "statistics": _described([-1], paddle.float64)}

    def run(inputs: Tensors) -> Tensors:
        call = planning.call_in_graph(op, inputs, signature.out_dtype)
        _check_lengths(op, inputs)
        copies = {name: inputs[name].clone() for name in updated}
        return call.forward({**inputs, **copies})

    return _register(op.name, signature.inputs, signature.outputs, describe, run)


@functools.cache
def _backward_operator(
    signature: _Signature, trained: tuple[str, ...]
) -> Callable[[Tensors], Tensors]:
    def forward_inputs(named: Tensors) -> Tensors:
        return {n: named[n] if n in named else named["total"] for n in signature.inputs}

    def run(named: Tensors) -> Tensors:
        inputs = forward_inputs(named)
        call = planning.call_in_graph(signature.op, inputs, signature.out_dtype)
        found = call.backward({**inputs, **named}, needs_dx="x" in trained)
        shared = call.problem.backward_plan.shared
        return {
            name: autograd.unshared(found[name], inputs[name].dtype, name in shared, False)
            for name in trained
        }

    inputs = *signature.kept, *(f"d{name}" for name in signature.results)
    # Paddle takes a name that ends in "_grad" for a part of another operator.
    return _register(f"{signature.op.name}_backward", inputs, trained, forward_inputs, run)


def _check_lengths(op: Any, inputs: Mapping[str, Any]) -> None:
    """Checks the values of `lengths`, which were not known when the graph was built."""
    if "lengths" in inputs:
        with arguments.argument_errors(op.name):
            check_length_values(inputs["lengths"].tolist(), inputs["x"].shape, op.channel_axis)


def _with_paddles_axes(value: Tensor) -> Tensor:
    """Restores NHWC axes under oneDNN, which puts channels second. Only Paddle's operators can."""
    (is_onednn_on,) = paddle.get_flags("FLAGS_use_onednn").values()
    return paddle.assign(value) if is_onednn_on and value.ndim > 2 else value


def _in_plain_layout(tensor: Any) -> Any:
    """Copies a result of oneDNN's, which lies in an order that its strides do not show.

    Paddle reorders it for its own operators, such as `clone`, but not for a Python operator.
    Such results come even where the flag was off during tracing, as for bfloat16.
    """
    return tensor.clone() if tensor.layout == "ONEDNN" else tensor


def _described(shape: Sequence[int], dtype: paddle.dtype) -> Any:
    return paddle.static.MetaTensor(dtype=dtype, shape=shape)  # type: ignore[attr-defined]


@functools.cache
def _prepare_paddle_inference() -> None:
    """Creates the process's first predictor, which would abort once a Python operator exists.

    This predictor has no model and fails, but only after it has set Paddle's thread count.
    """
    config = paddle.inference.Config()
    config.set_model(str(Path(__file__) / "no model"))
    config.set_cpu_math_library_num_threads(pool.thread_count(PaddleMemory.openmp_libraries) or 1)
    with contextlib.suppress(RuntimeError):
        paddle.inference.create_predictor(config)


def _register(
    name: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    describe: Callable[[Tensors], Tensors],
    run: Callable[[Tensors], Tensors],
) -> Callable[[Tensors], Tensors]:
    """Registers an operator. `paddle.static.register_op` makes two programs on each call."""
    _prepare_paddle_inference()

    def by_position(function: Callable[[Tensors], Tensors], *values: Tensor) -> tuple[Tensor, ...]:
        found = function(dict(zip(inputs, values, strict=True)))
        return tuple(found[output] for output in outputs)

    def run_eagerly(*values: Tensor) -> tuple[Tensor, ...]:
        frame_hook, previous = tracer.set_frame_hook(None), framework._dygraph_tracer()
        framework.global_var._dygraph_tracer_ = _TRACER
        try:
            return by_position(run, *map(_in_plain_layout, values))
        finally:
            framework.global_var._dygraph_tracer_ = previous
            tracer.set_frame_hook(frame_hook)

    definition = {
        "name": f"normkit_{name}_{next(_numbers)}",
        "input_names": list(inputs),
        "output_names": [f"{output}_out" for output in outputs],
        "attrs": {
            "infer_meta_fn_ptr": functools.partial(by_position, describe),
            "fn_ptr": run_eagerly,
        },
        "inplace_map": {},
    }

    def add_to_graph(named: Tensors) -> Tensors:
        operands = [_with_paddles_axes(named[each]) for each in inputs]
        values = _C_ops._run_python_op(*operands, **definition)  # type: ignore[attr-defined]
        return dict(zip(outputs, values, strict=True))

    return add_to_graph
