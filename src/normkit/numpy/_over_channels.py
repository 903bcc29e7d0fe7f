"""Layer norm, RMS norm, `normalize` and local response norm."""

from collections.abc import Sequence

from numpy.typing import ArrayLike, DTypeLike

from normkit import _ops
from normkit._core.activations import Choice
from normkit._ops.layer_norm import as_shape
from normkit.numpy import _bridge
from normkit.numpy._bridge import Pullback, result_of
from normkit.numpy._memory import Array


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
    arrays = dict(x=x, weight=weight, bias=bias, gate=gate) | _bridge.unpack(
        "layer_norm", modulation
    )
    attributes = as_shape(normalized_shape), eps, channel_axis, activation, gate_first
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
    arrays = dict(x=x, weight=weight, gate=gate) | _bridge.unpack("rms_norm", modulation)
    attributes = as_shape(normalized_shape), eps, channel_axis, activation, gate_first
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
    trained, attributes = tuple(arrays), (as_shape(normalized_shape), eps, channel_axis)
    arrays |= _bridge.unpack("add_layer_norm", modulation)
    return _bridge.vjp(_ops.AddLayerNorm, arrays, trained, attributes, None, out_dtype)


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
    trained, attributes = tuple(arrays), (as_shape(normalized_shape), eps, channel_axis)
    arrays |= _bridge.unpack("add_rms_norm", modulation)
    return _bridge.vjp(_ops.AddRMSNorm, arrays, trained, attributes, None, out_dtype)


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
    arrays, attributes = dict(x=x, weight=weight, bias=bias), (p, as_shape(axis), eps, activation)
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
    attributes = size, alpha, beta, k, channel_axis, convention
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
