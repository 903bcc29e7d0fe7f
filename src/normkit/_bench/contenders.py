"""Everything that is timed, as calls without arguments."""

import importlib.util
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit._bench.inputs import Inputs, keywords
from normkit._bench.workloads import EPS, MOMENTS, ROWS, Workload
from normkit.torch import functional

Calls = dict[str, Callable[[], Any]]
"""By pass, "forward" or "forward+backward". One that a contender cannot run is left out."""

FORWARD, BOTH = "forward", "forward+backward"
FROM_PADDLE = "normkit.paddle"


def _chained(norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A norm with the steps around it, as models write them."""

    def function(
        x: Tensor,
        *arguments: Any,
        activation: Any = None,
        offset: Any = None,
        modulation: Any = None,
        shortcut: Any = None,
        gate: Any = None,
        gate_first: bool = False,
        **rest: Any,
    ) -> Tensor:
        x = x if offset is None else x + offset[:, :, None, None]
        y = norm(x * F.silu(gate) if gate_first else x, *arguments, **rest)
        y = y * (1 + modulation[0][:, None]) + modulation[1][:, None] if modulation else y
        y = y if shortcut is None else y + shortcut
        name, *slope = activation if isinstance(activation, tuple) else [activation]
        y = getattr(F, name)(y, *slope) if name else y
        return y if gate is None or gate_first else y * F.silu(gate)

    return function


_STOCK = SimpleNamespace(
    **{name: _chained(getattr(F, name)) for name in (*MOMENTS, *ROWS)},
    normalize=_chained(lambda x, weight: F.normalize(x) * weight.view(-1, *[1] * (x.ndim - 2))),
    local_response_norm=F.local_response_norm,
    renorm=torch.renorm,
    weight_norm=torch._weight_norm,
)


def _function(library: Any, workload: Workload, x: Tensor) -> Callable[..., Any]:
    operator, get = getattr(library, workload.operator), workload.attributes.get
    count = len(workload.parameter_shapes)

    def chained(call: Callable[..., Any]) -> Callable[..., Any]:
        if not workload.steps:
            return partial(call, **keywords(workload, ()))
        return lambda x, *arrays: call(x, *arrays[:count], **keywords(workload, arrays))

    if workload.operator == "group_norm":
        groups = get("num_groups")
        return chained(lambda x, weight, bias, **k: operator(x, groups, weight, bias, **k))
    if workload.operator == "instance_norm":
        return chained(lambda x, weight, bias, **k: operator(x, None, None, weight, bias, **k))
    if workload.operator == "batch_norm":
        running = x.new_zeros(x.shape[1]), x.new_ones(x.shape[1])
        return chained(lambda x, weight, bias, **k: operator(x, *running, weight, bias, True, **k))
    if workload.operator in ROWS:
        shape = workload.shape[-1:]
        return chained(lambda x, *parameters, **k: operator(x, shape, *parameters, EPS, **k))
    if workload.operator == "normalize":
        return chained(lambda x, weight, **k: operator(x, weight=weight, **k))
    if workload.operator == "weight_norm":
        dim = -1 if get("axis") is None else get("axis")
        return lambda v, g: operator(v, g, dim)
    attributes = tuple(workload.attributes.values())
    return lambda x: operator(x, *attributes)


def _passes(function: Callable[..., Any], inputs: Inputs) -> Calls:
    leaves = [tensor.detach().requires_grad_() for tensor in (inputs.x, *inputs.parameters)]
    return {
        FORWARD: partial(function, inputs.x, *inputs.parameters),
        BOTH: lambda: torch.autograd.grad(function(*leaves), leaves, inputs.dy),
    }


def normkit(workload: Workload, inputs: Inputs) -> Calls:
    return _passes(_function(functional, workload, inputs.x), inputs)


def copy(workload: Workload, inputs: Inputs) -> Calls:
    """The bytes that any implementation must move, into buffers that are already in use."""
    x, dy = (tensor.as_strided([workload.size], [1]) for tensor in (inputs.x, inputs.dy))
    y, dx = torch.zeros_like(x), torch.zeros_like(x)
    return {FORWARD: lambda: y.copy_(x), BOTH: lambda: (y.copy_(x), torch.add(x, dy, out=dx))}


def _stock(workload: Workload, inputs: Inputs) -> Callable[..., Any]:
    function = _function(_STOCK, workload, inputs.x)
    lacks_dtype = workload.operator == "local_response_norm" and inputs.x.itemsize == 2
    if lacks_dtype and inputs.x.is_cpu:  # PyTorch has no 16-bit LRN there, so its users widen.
        return lambda x: function(x.float()).to(x.dtype)
    return function


def _eager(workload: Workload, inputs: Inputs) -> Calls:
    return _passes(_stock(workload, inputs), inputs)


def _compiled(workload: Workload, inputs: Inputs) -> Calls:
    torch.compiler.reset()
    return _passes(torch.compile(_stock(workload, inputs), dynamic=False), inputs)


def _from_module(module: str, name: str, workload: Workload, inputs: Inputs) -> Calls:
    if workload.target:  # Chains are compared with PyTorch alone.
        return {}
    calls: Calls = getattr(importlib.import_module(f"normkit._bench.{module}"), name)(
        workload, inputs
    )
    return calls


PEERS: dict[str, Callable[[Workload, Inputs], Calls]] = {
    "eager": _eager,
    "compile": _compiled,
    "paddle": partial(_from_module, "paddle_peer", "stock"),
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
