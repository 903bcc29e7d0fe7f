"""The public functions over channels: layer norm, RMS norm, `normalize`, local response norm."""

from collections.abc import Sequence

from numpy.typing import ArrayLike, DTypeLike

from normkit import _ops
from normkit._core.activations import Choice
from normkit._ops.layer_norm import as_shape
from normkit.numpy import _bridge
from normkit.numpy._arguments import modulation_arrays
from normkit.numpy._memory import Array
from normkit.numpy._pullbacks import Pullback
from normkit.numpy._signatures import result_of


def layer_norm_vjp(
    x: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    channel_axis: int | None = None,
    activation: Choice = None,
    modulation: tuple[ArrayLike, ArrayLike] | None = None,
    gate: ArrayLike | None = None,
    gate_first: bool = False,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
) -> tuple[Array, Pullback]:
    """`layer_norm`, and a pullback to `(dx, dweight, dbias)`."""
    arrays = dict(x=x, weight=weight, bias=bias, gate=gate)
    arrays |= modulation_arrays("layer_norm", modulation)
    attributes = {
        "normalized_shape": as_shape(normalized_shape),
        "eps": eps,
        "channel_axis": channel_axis,
        "activation": activation,
        "gate_first": gate_first,
    }
    return _bridge.vjp(_ops.LayerNorm, arrays, ("x", "weight", "bias"), attributes, out, out_dtype)


def rms_norm_vjp(
    x: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    eps: float | None = None,
    *,
    channel_axis: int | None = None,
    activation: Choice = None,
    modulation: tuple[ArrayLike, ArrayLike] | None = None,
    gate: ArrayLike | None = None,
    gate_first: bool = False,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
) -> tuple[Array, Pullback]:
    """`rms_norm`, and a pullback to `(dx, dweight)`."""
    arrays = dict(x=x, weight=weight, gate=gate)
    arrays |= modulation_arrays("rms_norm", modulation)
    attributes = {
        "normalized_shape": as_shape(normalized_shape),
        "eps": eps,
        "channel_axis": channel_axis,
        "activation": activation,
        "gate_first": gate_first,
    }
    return _bridge.vjp(_ops.RMSNorm, arrays, ("x", "weight"), attributes, out, out_dtype)


def add_layer_norm_vjp(
    x: ArrayLike,
    residual: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    channel_axis: int | None = None,
    modulation: tuple[ArrayLike, ArrayLike] | None = None,
    out_dtype: DTypeLike | None = None,
) -> tuple[tuple[Array, Array], Pullback]:
    """`add_layer_norm`, and `pullback(dy, dtotal=None)` to `(dx, dresidual, dweight, dbias)`."""
    arrays = dict(x=x, residual=residual, weight=weight, bias=bias)
    positional = tuple(arrays)
    attributes = {
        "normalized_shape": as_shape(normalized_shape),
        "eps": eps,
        "channel_axis": channel_axis,
    }
    arrays |= modulation_arrays("add_layer_norm", modulation)
    return _bridge.vjp(_ops.AddLayerNorm, arrays, positional, attributes, None, out_dtype)


def add_rms_norm_vjp(
    x: ArrayLike,
    residual: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    eps: float | None = None,
    *,
    channel_axis: int | None = None,
    modulation: tuple[ArrayLike, ArrayLike] | None = None,
    out_dtype: DTypeLike | None = None,
) -> tuple[tuple[Array, Array], Pullback]:
    """`add_rms_norm`, and `pullback(dy, dtotal=None)` to `(dx, dresidual, dweight)`."""
    arrays = dict(x=x, residual=residual, weight=weight)
    positional = tuple(arrays)
    attributes = {
        "normalized_shape": as_shape(normalized_shape),
        "eps": eps,
        "channel_axis": channel_axis,
    }
    arrays |= modulation_arrays("add_rms_norm", modulation)
    return _bridge.vjp(_ops.AddRMSNorm, arrays, positional, attributes, None, out_dtype)


def normalize_vjp(
    x: ArrayLike,
    p: float = 2.0,
    axis: int | Sequence[int] | None = 1,
    eps: float = 1e-12,
    *,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    activation: Choice = None,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
) -> tuple[Array, Pullback]:
    """`normalize`, and a pullback to `(dx,)`, with the attributes `weight` and `bias`."""
    arrays = dict(x=x, weight=weight, bias=bias)
    attributes = {"p": p, "axis": as_shape(axis), "eps": eps, "activation": activation}
    return _bridge.vjp(_ops.Normalize, arrays, ("x",), attributes, out, out_dtype)


def local_response_norm_vjp(
    x: ArrayLike,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    channel_axis: int = 1,
    convention: str = "torch",
) -> tuple[Array, Pullback]:
    """`local_response_norm`, and a pullback to `(dx,)`."""
    attributes = {
        "size": size,
        "alpha": alpha,
        "beta": beta,
        "k": k,
        "channel_axis": channel_axis,
        "convention": convention,
    }
    return _bridge.vjp(_ops.LocalResponseNorm, dict(x=x), ("x",), attributes)


layer_norm = result_of(
    layer_norm_vjp, "Standardize over the last axes, or over `channel_axis`, then scale and shift."
)
rms_norm = result_of(
    rms_norm_vjp,
    "Divide by the root mean square over the last axes, or over `channel_axis`, then scale.",
)
add_layer_norm = result_of(
    add_layer_norm_vjp, "`layer_norm(x + residual)` and `x + residual`, in one pass."
)
add_rms_norm = result_of(
    add_rms_norm_vjp, "`rms_norm(x + residual)` and `x + residual`, in one pass."
)
normalize = result_of(
    normalize_vjp, "`x / max(norm(x, p), eps)` along `axis`, then scale and shift."
)
local_response_norm = result_of(
    local_response_norm_vjp,
    "Damp each value by the squares in a window of `size` neighbouring channels.",
)
