"""Runs the workloads in PaddlePaddle, with its native operators and with `normkit.paddle`."""

from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import paddle
import paddle.nn.functional as F
import torch
from paddle.nn.utils.weight_norm_hook import _weight_norm

from normkit._command.bench.inputs import Calls, Inputs
from normkit._command.bench.workloads import BOTH, EPS, FORWARD, ROWS, Workload
from normkit.paddle import functional


def _native_group_norm(*args: Any, activation: str | None, **keywords: Any) -> Any:
    y = F.group_norm(*args, **keywords)
    return getattr(F, activation)(y) if activation else y


_NATIVE = SimpleNamespace(
    group_norm=_native_group_norm,
    instance_norm=F.instance_norm,
    batch_norm=F.batch_norm,
    layer_norm=F.layer_norm,
    local_response_norm=F.local_response_norm,
    renorm=paddle.renorm,
    weight_norm=_weight_norm,
)


class _NextLayer(paddle.autograd.PyLayer):
    """Hands the operator its upstream gradient, as the next layer of a model would.

    Paddle copies a gradient that is passed to `paddle.grad`, which takes longer than a fast
    operator. In a model only the loss's gradient is passed that way.
    """

    @staticmethod
    def forward(ctx: Any, y: Any, upstream: Callable[[], Any]) -> Any:  # type: ignore[override]
        ctx.upstream = upstream()
        return paddle.zeros([], y.dtype)

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:  # type: ignore[override]
        return ctx.upstream


def _function(
    library: ModuleType | SimpleNamespace, workload: Workload, data_format: str
) -> Callable[..., Any]:
    """Returns the library's operator, as a function of the input and the parameters alone."""
    operator = getattr(library, workload.operator)
    attributes = workload.attributes
    if workload.operator == "group_norm":
        groups = workload.groups
        activation = attributes.get("activation")
        return lambda x, weight, bias: operator(
            x, groups, weight=weight, bias=bias, data_format=data_format, activation=activation
        )
    if workload.operator == "instance_norm":
        return lambda x, weight, bias: operator(x, None, None, weight, bias)
    if workload.operator == "batch_norm":
        dtype: Any = "float64" if workload.dtype == "float64" else "float32"
        running = [paddle.ones([workload.shape[1]], dtype) for _ in range(2)]
        return lambda x, *affine: operator(
            x, *running, *affine, training=True, data_format=data_format
        )
    if workload.operator in ROWS:
        return lambda x, *parameters: operator(x, workload.shape[-1], *parameters, EPS)
    if workload.operator == "local_response_norm":
        return lambda x: operator(x, attributes["size"], data_format=data_format)
    axis = attributes["axis"]
    if workload.operator == "renorm":
        return lambda x: operator(x, float(attributes["p"]), axis, attributes["max_norm"])
    return lambda v, g: operator(v, g, -1 if axis is None else axis)


def _to_paddle(tensor: torch.Tensor, dtype: str) -> Any:
    return paddle.to_tensor(tensor.float().contiguous().numpy()).astype(getattr(paddle, dtype))


def _passes(library: ModuleType | SimpleNamespace, workload: Workload, inputs: Inputs) -> Calls:
    takes_format = workload.operator in ("group_norm", "batch_norm", "local_response_norm")
    if workload.layout == "channels_last" and not takes_format:
        return {}
    if workload.target or not hasattr(library, workload.operator):  # Chains have a target.
        return {}
    paddle.base.core.set_num_threads(torch.get_num_threads())
    x, dy = inputs.x, inputs.dy
    positions = {3: "L", 5: "DHW"}.get(x.ndim, "HW")
    data_format = f"NC{positions}"
    if workload.layout == "channels_last":  # Paddle states the layout in the shape.
        x, dy = x.movedim(1, -1), dy.movedim(1, -1)
        data_format = f"N{positions}C"
    parameters = [p.flatten() if p.ndim else p for p in inputs.parameters]
    upstream = _to_paddle(dy, workload.dtype)
    tensors = [_to_paddle(tensor, workload.dtype) for tensor in (x, *parameters)]
    leaves = [tensor.detach() for tensor in tensors]
    for leaf in leaves:
        leaf.stop_gradient = False
    function = _function(library, workload, data_format)
    return {
        FORWARD: lambda: function(*tensors),
        BOTH: lambda: paddle.grad(_NextLayer.apply(function(*leaves), lambda: upstream), leaves),
    }


def native(workload: Workload, inputs: Inputs) -> Calls:
    """Returns Paddle's own calls. Its CPU norms have no 16-bit kernels, and no RMS norm."""
    return _passes(_NATIVE, workload, inputs) if workload.dtype == "float32" else {}


def normkit(workload: Workload, inputs: Inputs) -> Calls:
    return _passes(functional, workload, inputs)


def as_torch(calls: Calls, workload: Workload) -> Calls:
    """Wraps Paddle's calls, so that they return PyTorch's tensors with the channels on axis 1."""

    def convert(tensor: Any) -> torch.Tensor:
        converted = torch.from_dlpack(tensor.detach())
        return converted.movedim(-1, 1) if workload.layout == "channels_last" else converted

    return {FORWARD: lambda: convert(calls[FORWARD]()), BOTH: lambda: [convert(calls[BOTH]()[0])]}
