"""Everything that is timed on a workload: normkit, a plain copy and the peers.

Each contender turns the same inputs into calls without arguments, so that timing treats all alike.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit._command.bench.inputs import Inputs, keywords
from normkit._command.bench.workloads import EPS, MOMENTS, ROWS, Workload
from normkit._command.bench.written_chains import FORMULAS, Results, as_tuple
from normkit._core.activations import Choice
from normkit._core.layout import Order
from normkit._ops.operator import Operator
from normkit.torch import _dispatch, backend, functional
from normkit.torch._kernels import planning, routes
from normkit.torch._operators.aliases import Tensors

Calls = dict[str, Callable[[], Any]]
"""By pass, "forward" or "forward+backward". One that a contender cannot run is left out.

A call returns its own framework's tensors: the result, or in both passes the gradients.
"""

FORWARD = "forward"
BOTH = "forward+backward"
FROM_PADDLE = "normkit.paddle"


def _chained(norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A norm with the steps around it, as models write them."""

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
    """The library's operator, as a function of the input and `Inputs.parameters` alone."""
    operator = getattr(library, workload.operator)
    count = len(workload.parameter_shapes)

    def chained(call: Callable[..., Tensor]) -> Callable[..., Tensor]:
        if not workload.steps:
            return partial(call, **keywords(workload, ()))
        return lambda x, *arrays: call(x, *arrays[:count], **keywords(workload, arrays))

    if workload.operator == "group_norm":
        groups = workload.groups
        return chained(lambda x, weight, bias, **steps: operator(x, groups, weight, bias, **steps))
    if workload.operator == "instance_norm":
        return chained(
            lambda x, weight, bias, **steps: operator(x, None, None, weight, bias, **steps)
        )
    if workload.operator == "batch_norm":
        running = x.new_zeros(x.shape[1]), x.new_ones(x.shape[1])
        return chained(
            lambda x, weight, bias, **steps: operator(
                x, *running, weight, bias, training=True, **steps
            )
        )
    if workload.operator in ROWS:
        shape = workload.shape[-1:]
        return chained(
            lambda x, *parameters, **steps: operator(x, shape, *parameters, EPS, **steps)
        )
    if workload.operator == "normalize":
        return chained(lambda x, weight, **steps: operator(x, weight=weight, **steps))
    if workload.operator == "weight_norm":
        axis = workload.attributes["axis"]
        dim = -1 if axis is None else axis
        return lambda v, g: operator(v, g, dim)
    attributes = tuple(workload.attributes.values())
    return lambda x: operator(x, *attributes)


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
    """Of normkit's kernels on an NVIDIA card, for each element. None if they cannot be counted."""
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
    from normkit._gpu.instructions import per_element  # It needs Triton.

    return per_element(problems[0])


def copy(workload: Workload, inputs: Inputs) -> Calls:
    """The bytes that any implementation must move, into buffers that are already in use."""
    x, dy = (tensor.as_strided([workload.size], [1]) for tensor in (inputs.x, inputs.dy))
    y, dx = torch.zeros_like(x), torch.zeros_like(x)
    return {FORWARD: lambda: y.copy_(x), BOTH: lambda: (y.copy_(x), torch.add(x, dy, out=dx))}


def _native(workload: Workload, inputs: Inputs) -> Callable[..., Results]:
    if workload.written:
        return FORMULAS[workload.written.formula]
    function = _function(_NATIVE, workload, inputs.x)
    lacks_dtype = workload.operator == "local_response_norm" and inputs.x.itemsize == 2
    if lacks_dtype and inputs.x.is_cpu:  # PyTorch has no 16-bit LRN there, so its users widen.
        return lambda x: function(x.float()).to(x.dtype)
    return function


def _eager(workload: Workload, inputs: Inputs) -> Calls:
    return _passes(_native(workload, inputs), inputs)


def _compiled(workload: Workload, inputs: Inputs) -> Calls:
    return _passes(torch.compile(_native(workload, inputs), dynamic=False), inputs)


def _from_module(module: str, function: str, workload: Workload, inputs: Inputs) -> Calls:
    """A contender whose module is imported only now, since its framework may not be installed."""
    if workload.target:  # Chains are compared with PyTorch alone.
        return {}
    imported = importlib.import_module(f"normkit._command.bench.{module}")
    return getattr(imported, function)(workload, inputs)


PEERS: dict[str, Callable[[Workload, Inputs], Calls]] = {
    "eager": _eager,
    "compile": _compiled,
    "paddle": partial(_from_module, "paddle_peer", "native"),
    "onnxruntime": partial(_from_module, "onnx_peer", "session"),
}
normkit_from_paddle = partial(_from_module, "paddle_peer", "normkit")
_PACKAGES = {"paddle": ["paddle"], "onnxruntime": ["onnx", "onnxruntime"]}


def is_installed(peer: str) -> bool:
    return all(importlib.util.find_spec(package) for package in _PACKAGES.get(peer, []))


def as_torch(calls: Calls, workload: Workload) -> Calls:
    """Paddle's calls, with their results as PyTorch's tensors and channels on axis 1."""

    def convert(tensor: Any) -> Tensor:
        converted = torch.from_dlpack(tensor.detach())
        return converted.movedim(-1, 1) if workload.layout == "channels_last" else converted

    return {FORWARD: lambda: convert(calls[FORWARD]()), BOTH: lambda: [convert(calls[BOTH]()[0])]}
