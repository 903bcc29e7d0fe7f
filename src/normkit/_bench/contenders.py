"""Everything that is timed, as calls without arguments."""

import importlib.util
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit._bench.inputs import Inputs
from normkit._bench.workloads import EPS, ROWS, Workload
from normkit.torch import functional

Calls = dict[str, Callable[[], Any]]
"""By pass, "forward" or "forward+backward". One that a contender cannot run is left out."""

FORWARD, BOTH = "forward", "forward+backward"
FROM_PADDLE = "normkit.paddle"


def _stock_group_norm(*args: Any, activation: str | None) -> Tensor:
    y = F.group_norm(*args)
    return getattr(F, activation)(y) if activation else y


_STOCK = SimpleNamespace(
    group_norm=_stock_group_norm,
    instance_norm=F.instance_norm,
    batch_norm=F.batch_norm,
    layer_norm=F.layer_norm,
    rms_norm=F.rms_norm,
    local_response_norm=F.local_response_norm,
    renorm=torch.renorm,
    weight_norm=torch._weight_norm,
)


def _function(library: Any, workload: Workload, x: Tensor) -> Callable[..., Any]:
    operator, get = getattr(library, workload.operator), workload.attributes.get
    if workload.operator == "group_norm":
        groups, activation = get("num_groups"), get("activation")
        return lambda x, weight, bias: operator(x, groups, weight, bias, activation=activation)
    if workload.operator == "instance_norm":
        return lambda x, weight, bias: operator(x, None, None, weight, bias)
    if workload.operator == "batch_norm":
        mean, variance = x.new_zeros(x.shape[1]), x.new_ones(x.shape[1])
        return lambda x, weight, bias: operator(x, mean, variance, weight, bias, True)
    if workload.operator in ROWS:
        shape = workload.shape[-1:]
        return lambda x, *parameters: operator(x, shape, *parameters, EPS)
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
