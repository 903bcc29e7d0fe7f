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
    """Returns the result of `layer_norm`, and a pullback to `(dx, dweight, dbias)`.

    >>> y, pullback = layer_norm_vjp(np.eye(4), 4, np.ones(4))
    >>> dx, dweight, dbias = pullback(np.ones_like(y))
    """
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


@result_of(layer_norm_vjp)
def layer_norm() -> None:
    """Standardizes over the last axes, or over `channel_axis`, and then scales and shifts.

    >>> layer_norm([[1.0, 3.0]], 2).round(3)
    array([[-1.,  1.]])
    """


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
    """Returns the result of `rms_norm`, and a pullback to `(dx, dweight)`.

    >>> y, pullback = rms_norm_vjp(np.eye(4), 4, np.ones(4))
    >>> dx, dweight = pullback(np.ones_like(y))
    """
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


@result_of(rms_norm_vjp)
def rms_norm() -> None:
    """Divides by the root mean square over the last axes, or over `channel_axis`, and scales.

    >>> rms_norm([[1.0, 7.0]], 2)
    array([[0.2, 1.4]])
    """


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
    """Returns `add_layer_norm`'s pair, and a pullback to `(dx, dresidual, dweight, dbias)`.

    >>> (y, total), pullback = add_layer_norm_vjp(np.eye(4), np.eye(4), 4)
    >>> dx, dresidual, dweight, dbias = pullback(np.ones_like(y), np.ones_like(total))
    """
    arrays = dict(x=x, residual=residual, weight=weight, bias=bias)
    positional = tuple(arrays)
    attributes = {
        "normalized_shape": as_shape(normalized_shape),
        "eps": eps,
        "channel_axis": channel_axis,
    }
    arrays |= modulation_arrays("add_layer_norm", modulation)
    return _bridge.vjp(_ops.AddLayerNorm, arrays, positional, attributes, None, out_dtype)


@result_of(add_layer_norm_vjp)
def add_layer_norm() -> None:
    """Returns `layer_norm(x + residual)` and `x + residual`, from one pass over memory.

    >>> y, total = add_layer_norm(np.eye(4), np.eye(4), 4)
    """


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
    """Returns `add_rms_norm`'s pair, and a pullback to `(dx, dresidual, dweight)`.

    >>> (y, total), pullback = add_rms_norm_vjp(np.eye(4), np.eye(4), 4)
    >>> dx, dresidual, dweight = pullback(np.ones_like(y), np.ones_like(total))
    """
    arrays = dict(x=x, residual=residual, weight=weight)
    positional = tuple(arrays)
    attributes = {
        "normalized_shape": as_shape(normalized_shape),
        "eps": eps,
        "channel_axis": channel_axis,
    }
    arrays |= modulation_arrays("add_rms_norm", modulation)
    return _bridge.vjp(_ops.AddRMSNorm, arrays, positional, attributes, None, out_dtype)


@result_of(add_rms_norm_vjp)
def add_rms_norm() -> None:
    """Returns `rms_norm(x + residual)` and `x + residual`, from one pass over memory.

    >>> y, total = add_rms_norm(np.eye(4), np.eye(4), 4)
    """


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
    """Returns the result of `normalize`, and a pullback to `(dx,)`.

    >>> y, pullback = normalize_vjp(np.eye(4), weight=np.ones(4))
    >>> dweight = pullback(np.ones_like(y)).weight
    """
    arrays = dict(x=x, weight=weight, bias=bias)
    attributes = {"p": p, "axis": as_shape(axis), "eps": eps, "activation": activation}
    return _bridge.vjp(_ops.Normalize, arrays, ("x",), attributes, out, out_dtype)


@result_of(normalize_vjp)
def normalize() -> None:
    """Scales the vectors along `axis` to unit length.

    >>> normalize([[3.0, 4.0]])
    array([[0.6, 0.8]])
    """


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
    """Returns the result of `local_response_norm`, and a pullback to `(dx,)`.

    >>> y, pullback = local_response_norm_vjp(np.ones((1, 4, 1)), 3)
    >>> (dx,) = pullback(np.ones_like(y))
    """
    attributes = {
        "size": size,
        "alpha": alpha,
        "beta": beta,
        "k": k,
        "channel_axis": channel_axis,
        "convention": convention,
    }
    return _bridge.vjp(_ops.LocalResponseNorm, dict(x=x), ("x",), attributes)


@result_of(local_response_norm_vjp)
def local_response_norm() -> None:
    """Damps each value by the squares in a window of `size` neighbouring channels.

    >>> local_response_norm(np.ones((1, 4, 1)), 3, alpha=3, beta=1).ravel().round(2)
    array([0.33, 0.25, 0.25, 0.33])
    """
