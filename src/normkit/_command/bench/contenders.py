"""The contenders on a workload are normkit, a plain copy and the peers.

Each contender turns the same inputs into calls without arguments, so that timing treats all alike.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit._command.bench.inputs import Calls, Inputs, keywords
from normkit._command.bench.workloads import BOTH, EPS, FORWARD, MOMENTS, ROWS, Workload
from normkit._command.bench.written_chains import FORMULAS, Results, as_tuple
from normkit._core.activations import Choice
from normkit._core.layout import Order
from normkit._ops.operator import Operator
from normkit.torch import _dispatch, backend, functional
from normkit.torch._kernels import planning, routes
from normkit.torch._operators.aliases import Tensors

FROM_PADDLE = "normkit.paddle"


def _chained(norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps a norm in the steps of a chain, as models write them."""

    def function(
        x: Tensor,
        *arguments: object,
        activation: Choice = None,
        offset: Tensor | None = None,
        modulation: tuple[Tensor, Tensor] | None = None,
        shortcut: Tensor | None = None,
        gate: Tensor | None = None,
        gate_first: bool = False,
        **rest: object,
    ) -> Tensor:
        if offset is not None:
            x = x + offset[:, :, None, None]
        if gate is not None and gate_first:
            x = x * F.silu(gate)
        y = norm(x, *arguments, **rest)
        if modulation is not None:
            scale, shift = modulation
            y = y * (1 + scale[:, None]) + shift[:, None]
        if shortcut is not None:
            y = y + shortcut
        if isinstance(activation, tuple):
            name, parameter = activation
            y = getattr(F, name)(y, parameter)
        elif activation is not None:
            y = getattr(F, activation)(y)
        if gate is not None and not gate_first:
            y = y * F.silu(gate)
        return y

    return function


_NATIVE = SimpleNamespace(
    **{name: _chained(getattr(F, name)) for name in (*MOMENTS, *ROWS)},
    normalize=_chained(lambda x, weight: F.normalize(x) * weight.view(-1, *[1] * (x.ndim - 2))),
    local_response_norm=F.local_response_norm,
    renorm=torch.renorm,
    weight_norm=torch._weight_norm,
)


def _function(
    library: ModuleType | SimpleNamespace, workload: Workload, x: Tensor
) -> Callable[..., Tensor]:
    """Returns the library's operator, as a function of the input and `Inputs.parameters` alone."""
    operator = getattr(library, workload.operator)
    # `before` and `after` are the positional arguments around the weight and the bias.
    before: tuple[object, ...] = ()
    after: tuple[object, ...] = ()
    if workload.operator == "group_norm":
        before = (workload.groups,)
    elif workload.operator == "instance_norm":
        before = None, None
    elif workload.operator == "batch_norm":
        # Batch norm is timed in training.
        before, after = (x.new_zeros(x.shape[1]), x.new_ones(x.shape[1])), (True,)
    elif workload.operator in ROWS:
        before, after = (workload.shape[-1:],), (EPS,)
    elif workload.operator == "normalize":
        return lambda x, weight: operator(x, weight=weight, **workload.attributes)
    else:  # An axis of None is PyTorch's `dim=-1`.
        after = tuple(-1 if value is None else value for value in workload.attributes.values())
    if not workload.steps:  # A tiny call's time must not include that of `keywords`.
        fixed = keywords(workload, ())
        return lambda x, *parameters: operator(x, *before, *parameters, *after, **fixed)
    count = len(workload.parameter_shapes)
    return lambda x, *arrays: operator(
        x, *before, *arrays[:count], *after, **keywords(workload, arrays)
    )


def _passes(function: Callable[..., Results], inputs: Inputs) -> Calls:
    leaves = [tensor.detach().requires_grad_() for tensor in (inputs.x, *inputs.parameters)]

    def both() -> tuple[Tensor, ...]:
        results = as_tuple(function(*leaves))
        return torch.autograd.grad(results, leaves, [inputs.dy] * len(results))

    return {FORWARD: partial(function, inputs.x, *inputs.parameters), BOTH: both}


def normkit(workload: Workload, inputs: Inputs) -> Calls:
    if workload.written:
        formula = FORMULAS[workload.written.formula]
        return _passes(torch.compile(formula, backend=backend, dynamic=False), inputs)
    return _passes(_function(functional, workload, inputs.x), inputs)


def instructions(forward: Callable[[], object]) -> float | None:
    """Counts the instructions for each element in normkit's kernels on an NVIDIA card.

    The result is None if they cannot be counted.
    """
    problems = []

    def observe(
        op: Operator, arrays: Tensors, route: str, dtype: torch.dtype, order: Order | None
    ) -> None:
        if route is routes.KERNEL:
            problems.append(planning.problem_for(op, arrays, dtype, order))

    _dispatch.observers.append(observe)
    try:
        forward()
    finally:
        _dispatch.observers.remove(observe)
    if len(problems) != 1 or torch.version.hip:
        return None
    from normkit._gpu.instructions import per_element  # Triton may not be installed.

    return per_element(problems[0])


def copy(workload: Workload, inputs: Inputs) -> Calls:
    """Returns calls that move the bytes that any implementation must, into buffers in use."""
    x, dy = (tensor.as_strided([workload.size], [1]) for tensor in (inputs.x, inputs.dy))
    y, dx = torch.zeros_like(x), torch.zeros_like(x)
    return {FORWARD: lambda: y.copy_(x), BOTH: lambda: (y.copy_(x), torch.add(x, dy, out=dx))}


def _native(workload: Workload, inputs: Inputs) -> Callable[..., Results]:
    if workload.written:
        return FORMULAS[workload.written.formula]
    function = _function(_NATIVE, workload, inputs.x)
    lacks_dtype = workload.operator == "local_response_norm" and inputs.x.itemsize == 2
    if lacks_dtype and inputs.x.is_cpu:  # PyTorch has no 16-bit LRN on a CPU, so its users widen.
        return lambda x: function(x.float()).to(x.dtype)
    return function


def _paddle(workload: Workload, inputs: Inputs) -> Calls:
    from normkit._command.bench import paddle_peer  # Paddle may not be installed.

    return paddle_peer.native(workload, inputs)


def _onnx_runtime(workload: Workload, inputs: Inputs) -> Calls:
    """Runs the forward pass of a planar float32 workload, if ONNX has its operator."""
    from normkit._command.bench.onnx_graphs import NODES, session_for  # ONNX may not be installed.

    operator, attributes = workload.operator, workload.attributes
    is_plain = (workload.dtype, workload.layout, workload.target) == ("float32", "planar", None)
    if not is_plain or operator not in NODES:
        return {}
    if operator == "local_response_norm" and (inputs.x.ndim != 4 or attributes["size"] % 2 == 0):
        return {}  # ONNX Runtime's LRN takes only images and odd windows.
    arrays = [tensor.numpy() for tensor in (inputs.x, *inputs.parameters)]
    return {FORWARD: session_for(operator, attributes, arrays, torch.get_num_threads())}


PEERS: dict[str, Callable[[Workload, Inputs], Calls]] = {
    "eager": lambda workload, inputs: _passes(_native(workload, inputs), inputs),
    "compile": lambda workload, inputs: _passes(
        torch.compile(_native(workload, inputs), dynamic=False), inputs
    ),
    "paddle": _paddle,
    "onnxruntime": _onnx_runtime,
}
_PACKAGES = {
    "paddle": ["paddle"],
    "onnxruntime": ["onnx", "onnxruntime"],
    "openvino": ["onnx", "openvino"],
}


def is_installed(peer: str) -> bool:
    return all(importlib.util.find_spec(package) for package in _PACKAGES.get(peer, []))
