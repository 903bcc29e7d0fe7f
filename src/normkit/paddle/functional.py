"""The operators as functions, with the signatures of Paddle's own.

Keyword arguments add the steps that `normkit.torch.functional` describes.
"""

from collections.abc import Sequence as _Sequence
from typing import Any as _Any
from typing import overload as _overload

from paddle import Tensor as _Tensor
from paddle._typing import DTypeLike as _DTypeLike
from paddle.utils.decorator_utils import param_two_alias as _aliases

from normkit import _ops
from normkit._core.activations import Choice as _Choice
from normkit._docstrings import documented as _documented
from normkit._ops.layer_norm import as_shape as _as_shape
from normkit._ops.weight_norm import axis_for_dim as _axis_for_dim
from normkit.paddle import _extras
from normkit.paddle._dispatch import apply as _apply
from normkit.paddle._kernels.tracer import opaque as _opaque
from normkit.paddle._operators.arguments import channel_axis as _channel_axis

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "normalize",
    "renorm",
    "rms_norm",
    "weight_norm",
]

_ALIASES = {"input": "x", "eps": "epsilon"}


@_opaque
def _group_norm(
    x: _Tensor,
    num_groups: int,
    epsilon: float = 1e-5,
    weight: _Tensor | None = None,
    bias: _Tensor | None = None,
    data_format: str = "NCHW",
    name: str | None = None,
    *,
    activation: _Choice = None,
    lengths: _Tensor | _Sequence[int] | None = None,
    modulation: tuple[_Tensor, _Tensor] | None = None,
    offset: _Tensor | None = None,
    shortcut: _Tensor | None = None,
    inplace: bool = False,
    out_dtype: _DTypeLike | None = None,
) -> _Tensor:
    axis = _channel_axis("group_norm", data_format)
    arrays = {"x": x, "weight": weight, "bias": bias, "offset": offset, "shortcut": shortcut}
    if lengths is not None or modulation is not None:
        arrays["lengths"] = _extras.lengths("group_norm", lengths, x, axis)
        arrays.update(_extras.modulation("group_norm", modulation))
    return _apply(
        _ops.GroupNorm,
        arrays,
        {"groups": num_groups, "eps": epsilon, "channel_axis": axis, "activation": activation},
        out_dtype,
        inplace,
    )


@_overload
def group_norm(
    x: _Tensor,
    num_groups: int,
    epsilon: float = 1e-5,
    weight: _Tensor | None = None,
    bias: _Tensor | None = None,
    data_format: str = "NCHW",
    name: str | None = None,
    *,
    activation: _Choice = None,
    lengths: _Tensor | _Sequence[int] | None = None,
    modulation: tuple[_Tensor, _Tensor] | None = None,
    offset: _Tensor | None = None,
    shortcut: _Tensor | None = None,
    inplace: bool = False,
    out_dtype: _DTypeLike | None = None,
) -> _Tensor: ...


@_overload
def group_norm(
    input: _Tensor,
    num_groups: int,
    weight: _Tensor | None = None,
    bias: _Tensor | None = None,
    eps: float = 1e-5,
    *,
    data_format: str = "NCHW",
    activation: _Choice = None,
    lengths: _Tensor | _Sequence[int] | None = None,
    modulation: tuple[_Tensor, _Tensor] | None = None,
    offset: _Tensor | None = None,
    shortcut: _Tensor | None = None,
    inplace: bool = False,
    out_dtype: _DTypeLike | None = None,
) -> _Tensor: ...


@_documented("group_norm", like=_group_norm)
@_opaque
def group_norm(*args: _Any, **kwargs: _Any) -> _Tensor:
    """Standardizes each sample's groups of channels, like `paddle.nn.functional.group_norm`.

    Like Paddle's, it also takes PyTorch's order: `(input, num_groups, weight, bias, eps)`.

    >>> y = group_norm(paddle.randn([2, 5, 6]), 3, data_format="NLC", activation="silu")
    """
    third_is_weight = len(args) > 2 and (args[2] is None or hasattr(args[2], "stop_gradient"))
    if not third_is_weight and kwargs.keys().isdisjoint(_ALIASES):
        return _group_norm(*args, **kwargs)
    named: dict[str, _Any] = {}
    if third_is_weight:
        if len(args) > 5:
            raise TypeError(f"group_norm: got {len(args)} arguments in PyTorch's order, expected 5")
        named = dict(zip(("weight", "bias", "epsilon"), args[2:], strict=False))
        args = args[:2]
    renamed = {name: kwargs.pop(alias) for alias, name in _ALIASES.items() if alias in kwargs}
    return _group_norm(*args, **named, **renamed, **kwargs)  # type: ignore[misc]


@_documented("instance_norm")
@_opaque
def instance_norm(
    x: _Tensor,
    running_mean: _Tensor | None = None,
    running_var: _Tensor | None = None,
    weight: _Tensor | None = None,
    bias: _Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.9,
    eps: float = 1e-5,
    data_format: str = "NCHW",
    name: str | None = None,
    *,
    activation: _Choice = None,
    lengths: _Tensor | _Sequence[int] | None = None,
    modulation: tuple[_Tensor, _Tensor] | None = None,
    offset: _Tensor | None = None,
    shortcut: _Tensor | None = None,
    inplace: bool = False,
    out_dtype: _DTypeLike | None = None,
) -> _Tensor:
    """Standardizes each channel of each sample. Like Paddle's, it keeps no running statistics.

    >>> instance_norm(paddle.to_tensor([[[1.0, 3.0, 9.0]]]), lengths=[2]).numpy().round(3)
    array([[[-1.,  1.,  0.]]], dtype=float32)
    """
    axis = _channel_axis("instance_norm", data_format)
    arrays = {"x": x, "weight": weight, "bias": bias, "offset": offset, "shortcut": shortcut}
    if lengths is not None or modulation is not None:
        arrays["lengths"] = _extras.lengths("instance_norm", lengths, x, axis)
        arrays.update(_extras.modulation("instance_norm", modulation))
    return _apply(
        _ops.InstanceNorm,
        arrays,
        {
            "training": True,
            "momentum": 0.0,
            "eps": eps,
            "channel_axis": axis,
            "activation": activation,
            "unbiased": False,
        },
        out_dtype,
        inplace,
    )


@_documented("batch_norm")
@_opaque
def batch_norm(
    x: _Tensor,
    running_mean: _Tensor,
    running_var: _Tensor,
    weight: _Tensor | None = None,
    bias: _Tensor | None = None,
    training: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool | None = None,
    name: str | None = None,
    *,
    activation: _Choice = None,
    shortcut: _Tensor | None = None,
    inplace: bool = False,
    out_dtype: _DTypeLike | None = None,
) -> _Tensor:
    """Standardizes each channel over the whole batch, like `paddle.nn.functional.batch_norm`.

    `momentum` weighs the old value, and the running variance is biased.

    >>> mean, variance = paddle.zeros([6]), paddle.ones([6])
    >>> y = batch_norm(paddle.randn([2, 6, 5, 5]), mean, variance, training=True, activation="relu")
    """
    axis = _channel_axis("batch_norm", data_format)
    training, momentum = _extras.batch_mode(training, use_global_stats, momentum)
    arrays = {
        "x": x,
        "weight": weight,
        "bias": bias,
        "shortcut": shortcut,
        "running_mean": running_mean,
        "running_var": running_var,
    }
    return _apply(
        _ops.BatchNorm,
        arrays,
        {
            "training": training,
            "momentum": momentum,
            "eps": epsilon,
            "channel_axis": axis,
            "activation": activation,
            "unbiased": False,
        },
        out_dtype,
        inplace,
    )


@_documented("layer_norm")
@_opaque
@_aliases(["x", "input"], ["epsilon", "eps"])
def layer_norm(
    x: _Tensor,
    normalized_shape: int | _Sequence[int],
    weight: _Tensor | None = None,
    bias: _Tensor | None = None,
    epsilon: float = 1e-5,
    name: str | None = None,
    *,
    channel_axis: int | None = None,
    activation: _Choice = None,
    modulation: tuple[_Tensor, _Tensor] | None = None,
    gate: _Tensor | None = None,
    gate_first: bool = False,
    inplace: bool = False,
    out_dtype: _DTypeLike | None = None,
) -> _Tensor:
    """Standardizes over the last axes or `channel_axis`, like `paddle.nn.functional.layer_norm`.

    As in Paddle, the parameters may be flat, and `input` and `eps` stand for `x` and `epsilon`.

    >>> layer_norm(paddle.to_tensor([[1.0, 3.0]]), 2).numpy().round(3)
    array([[-1.,  1.]], dtype=float32)
    """
    shape, parameters = _extras.unflattened(normalized_shape, weight=weight, bias=bias)
    arrays = {"x": x, "gate": gate, **parameters, **_extras.modulation("layer_norm", modulation)}
    return _apply(
        _ops.LayerNorm,
        arrays,
        {
            "normalized_shape": shape,
            "eps": epsilon,
            "channel_axis": channel_axis,
            "activation": activation,
            "gate_first": gate_first,
        },
        out_dtype,
        inplace,
    )


@_documented("rms_norm")
@_opaque
def rms_norm(
    input: _Tensor,
    normalized_shape: int | _Sequence[int],
    weight: _Tensor | None = None,
    eps: float = 1e-5,
    name: str | None = None,
    *,
    channel_axis: int | None = None,
    activation: _Choice = None,
    modulation: tuple[_Tensor, _Tensor] | None = None,
    gate: _Tensor | None = None,
    gate_first: bool = False,
    inplace: bool = False,
    out_dtype: _DTypeLike | None = None,
) -> _Tensor:
    """Divides by the root mean square over the last axes. Unlike Paddle's, it returns one tensor.

    >>> rms_norm(paddle.to_tensor([[1.0, 7.0]]), 2).numpy().round(3)
    array([[0.2, 1.4]], dtype=float32)
    """
    shape, parameters = _extras.unflattened(normalized_shape, weight=weight)
    arrays = {"x": input, "gate": gate, **parameters, **_extras.modulation("rms_norm", modulation)}
    return _apply(
        _ops.RMSNorm,
        arrays,
        {
            "normalized_shape": shape,
            "eps": eps,
            "channel_axis": channel_axis,
            "activation": activation,
            "gate_first": gate_first,
        },
        out_dtype,
        inplace,
    )


@_documented("add_layer_norm")
@_opaque
def add_layer_norm(
    x: _Tensor,
    residual: _Tensor,
    normalized_shape: int | _Sequence[int],
    weight: _Tensor | None = None,
    bias: _Tensor | None = None,
    epsilon: float = 1e-5,
    name: str | None = None,
    *,
    channel_axis: int | None = None,
    modulation: tuple[_Tensor, _Tensor] | None = None,
    out_dtype: _DTypeLike | None = None,
) -> tuple[_Tensor, _Tensor]:
    """Returns `layer_norm(x + residual)` and `x + residual`, from one pass over memory.

    >>> y, total = add_layer_norm(paddle.randn([2, 5, 8]), paddle.randn([2, 5, 8]), 8)
    """
    shape, parameters = _extras.unflattened(normalized_shape, weight=weight, bias=bias)
    arrays = {
        "x": x,
        "residual": residual,
        **parameters,
        **_extras.modulation("add_layer_norm", modulation),
    }
    return _apply(
        _ops.AddLayerNorm,
        arrays,
        {"normalized_shape": shape, "eps": epsilon, "channel_axis": channel_axis},
        out_dtype,
    )


@_documented("add_rms_norm")
@_opaque
def add_rms_norm(
    input: _Tensor,
    residual: _Tensor,
    normalized_shape: int | _Sequence[int],
    weight: _Tensor | None = None,
    eps: float = 1e-5,
    name: str | None = None,
    *,
    channel_axis: int | None = None,
    modulation: tuple[_Tensor, _Tensor] | None = None,
    out_dtype: _DTypeLike | None = None,
) -> tuple[_Tensor, _Tensor]:
    """Returns `rms_norm(input + residual)` and `input + residual`, from one pass over memory.

    >>> y, total = add_rms_norm(paddle.randn([2, 5, 8]), paddle.randn([2, 5, 8]), 8)
    """
    shape, parameters = _extras.unflattened(normalized_shape, weight=weight)
    arrays = {
        "x": input,
        "residual": residual,
        **parameters,
        **_extras.modulation("add_rms_norm", modulation),
    }
    return _apply(
        _ops.AddRMSNorm,
        arrays,
        {"normalized_shape": shape, "eps": eps, "channel_axis": channel_axis},
        out_dtype,
    )


@_documented("normalize")
@_opaque
def normalize(
    x: _Tensor,
    p: float = 2,
    axis: int = 1,
    epsilon: float = 1e-12,
    *,
    name: str | None = None,
    weight: _Tensor | None = None,
    bias: _Tensor | None = None,
    activation: _Choice = None,
    inplace: bool = False,
    out_dtype: _DTypeLike | None = None,
) -> _Tensor:
    """Scales the vectors along `axis` to unit length, like `paddle.nn.functional.normalize`.

    >>> normalize(paddle.to_tensor([[3.0, 4.0]])).numpy().round(3)
    array([[0.6, 0.8]], dtype=float32)
    """
    arrays = {"x": x, "weight": weight, "bias": bias}
    return _apply(
        _ops.Normalize,
        arrays,
        {"p": p, "axis": _as_shape(axis), "eps": epsilon, "activation": activation},
        out_dtype,
        inplace,
    )


@_documented("local_response_norm")
@_opaque
def local_response_norm(
    x: _Tensor,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    data_format: str = "NCHW",
    name: str | None = None,
) -> _Tensor:
    """Damps each value by the squares in its neighbouring channels, like Paddle's function.

    >>> local_response_norm(paddle.ones([1, 4, 1]), 3, alpha=3, beta=1).numpy().ravel().round(2)
    array([0.33, 0.25, 0.25, 0.33], dtype=float32)
    """
    axis = _channel_axis("local_response_norm", data_format)
    return _apply(
        _ops.LocalResponseNorm,
        {"x": x},
        {"size": size, "alpha": alpha, "beta": beta, "k": k, "channel_axis": axis},
    )


@_documented("renorm")
@_opaque
def renorm(x: _Tensor, p: float, axis: int, max_norm: float) -> _Tensor:
    """Scales each slice whose p-norm exceeds `max_norm` down to it, like `paddle.renorm`.

    >>> renorm(paddle.to_tensor([[3.0, 4.0], [0.3, 0.4]]), 2, 0, 1.0).norm(axis=1).numpy().round(3)
    array([1. , 0.5], dtype=float32)
    """
    return _apply(_ops.Renorm, {"x": x}, {"p": p, "axis": axis, "max_norm": max_norm})


@_documented("weight_norm")
@_opaque
def weight_norm(v: _Tensor, g: _Tensor, dim: int | None = 0) -> _Tensor:
    """Returns the weight of direction `v` and length `g`. As in Paddle, `dim=-1` means None.

    >>> weight_norm(paddle.to_tensor([[3.0, 4.0]]), paddle.to_tensor([0.5])).numpy().round(3)
    array([[0.3, 0.4]], dtype=float32)
    """
    return _apply(_ops.WeightNorm, {"x": v, "gain": g}, {"axis": _axis_for_dim(dim)})
