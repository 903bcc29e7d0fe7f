"""The operators on NumPy arrays. A result keeps its input's dtype and layout.

Each `_vjp` returns the result and a pullback. `pullback(dy)` gives a tuple with one gradient per
positional array, None for an absent one. It reads the inputs again, so leave them unchanged.
"""

from collections.abc import Sequence as _Sequence

from numpy.typing import ArrayLike as _ArrayLike

from normkit._ops.batch_norm import BatchNorm as _BatchNorm
from normkit._ops.batch_norm import InstanceNorm as _InstanceNorm
from normkit._ops.checks import exclusive as _check_exclusive
from normkit._ops.group_norm import GroupNorm as _GroupNorm
from normkit._ops.layer_norm import LayerNorm as _LayerNorm
from normkit._ops.layer_norm import RMSNorm as _RMSNorm
from normkit._ops.layer_norm import as_shape as _as_shape
from normkit._ops.local_response_norm import LocalResponseNorm as _LocalResponseNorm
from normkit._ops.renorm import Renorm as _Renorm
from normkit._ops.spectral_norm import SpectralNorm as _SpectralNorm
from normkit._ops.tiles import GroupStatistics
from normkit._ops.weight_norm import WeightNorm as _WeightNorm
from normkit.numpy import _bridge, _halves, _spectral
from normkit.numpy._memory import Array as _Array

__all__ = [
    "GroupStatistics",
    "add_layer_norm",
    "add_layer_norm_vjp",
    "add_rms_norm",
    "add_rms_norm_vjp",
    "batch_norm",
    "batch_norm_vjp",
    "group_norm",
    "group_norm_vjp",
    "group_statistics",
    "instance_norm",
    "instance_norm_vjp",
    "layer_norm",
    "layer_norm_vjp",
    "local_response_norm",
    "local_response_norm_vjp",
    "renorm",
    "renorm_vjp",
    "rms_norm",
    "rms_norm_vjp",
    "spectral_norm",
    "spectral_norm_vjp",
    "weight_norm",
    "weight_norm_vjp",
]


def group_norm(
    x: _ArrayLike,
    num_groups: int,
    weight: _ArrayLike | None = None,
    bias: _ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    channel_axis: int = 1,
    activation: str | None = None,
    lengths: _ArrayLike | None = None,
    modulation: tuple[_ArrayLike, _ArrayLike] | None = None,
    statistics: GroupStatistics | None = None,
) -> _Array:
    """Standardize each sample's groups of channels, then scale, shift, modulate and activate."""
    return group_norm_vjp(
        x,
        num_groups,
        weight,
        bias,
        eps,
        channel_axis=channel_axis,
        activation=activation,
        lengths=lengths,
        modulation=modulation,
        statistics=statistics,
    )[0]


def group_norm_vjp(
    x: _ArrayLike,
    num_groups: int,
    weight: _ArrayLike | None = None,
    bias: _ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    channel_axis: int = 1,
    activation: str | None = None,
    lengths: _ArrayLike | None = None,
    modulation: tuple[_ArrayLike, _ArrayLike] | None = None,
    statistics: GroupStatistics | None = None,
) -> tuple[_Array, _bridge.Pullback]:
    """`group_norm`, and a pullback to `(dx, dweight, dbias)`, whose `.modulation` is a pair."""
    arrays = x, weight, bias, *_bridge.unpack(modulation), lengths
    attributes = num_groups, eps, channel_axis, activation
    if statistics is None:
        return _bridge.vjp(_GroupNorm, arrays, (0, 1, 2), *attributes)
    with _bridge.refusals("group_norm"):
        _check_exclusive(statistics=statistics, lengths=lengths)
    return _halves.vjp(arrays, attributes, statistics)


def group_statistics(
    x: _ArrayLike,
    num_groups: int,
    previous: GroupStatistics | None = None,
    *,
    channel_axis: int = 1,
) -> GroupStatistics:
    """A tile's statistics, merged with those of the tiles before, for `group_norm(statistics=)`."""
    return _halves.accumulate(x, num_groups, previous, channel_axis)


def instance_norm(
    x: _ArrayLike,
    weight: _ArrayLike | None = None,
    bias: _ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    running_mean: _Array | None = None,
    running_var: _Array | None = None,
    training: bool = True,
    momentum: float = 0.1,
    channel_axis: int = 1,
    activation: str | None = None,
    lengths: _ArrayLike | None = None,
) -> _Array:
    """Standardize each sample's channels. Training updates the running statistics in place."""
    return instance_norm_vjp(
        x,
        weight,
        bias,
        eps,
        running_mean=running_mean,
        running_var=running_var,
        training=training,
        momentum=momentum,
        channel_axis=channel_axis,
        activation=activation,
        lengths=lengths,
    )[0]


def instance_norm_vjp(
    x: _ArrayLike,
    weight: _ArrayLike | None = None,
    bias: _ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    running_mean: _Array | None = None,
    running_var: _Array | None = None,
    training: bool = True,
    momentum: float = 0.1,
    channel_axis: int = 1,
    activation: str | None = None,
    lengths: _ArrayLike | None = None,
) -> tuple[_Array, _bridge.Pullback]:
    """`instance_norm`, and a pullback to `(dx, dweight, dbias)`."""
    arrays = x, weight, bias, lengths, running_mean, running_var
    attributes = training, momentum, eps, channel_axis, activation, True
    return _bridge.vjp(_InstanceNorm, arrays, (0, 1, 2), *attributes)


def batch_norm(
    x: _ArrayLike,
    weight: _ArrayLike | None = None,
    bias: _ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    running_mean: _Array | None = None,
    running_var: _Array | None = None,
    training: bool = True,
    momentum: float = 0.1,
    channel_axis: int = 1,
    activation: str | None = None,
) -> _Array:
    """Standardize each channel over the batch. Training updates the running statistics in place."""
    return batch_norm_vjp(
        x,
        weight,
        bias,
        eps,
        running_mean=running_mean,
        running_var=running_var,
        training=training,
        momentum=momentum,
        channel_axis=channel_axis,
        activation=activation,
    )[0]


def batch_norm_vjp(
    x: _ArrayLike,
    weight: _ArrayLike | None = None,
    bias: _ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    running_mean: _Array | None = None,
    running_var: _Array | None = None,
    training: bool = True,
    momentum: float = 0.1,
    channel_axis: int = 1,
    activation: str | None = None,
) -> tuple[_Array, _bridge.Pullback]:
    """`batch_norm`, and a pullback to `(dx, dweight, dbias)`."""
    arrays = x, weight, bias, None, running_mean, running_var
    attributes = training, momentum, eps, channel_axis, activation, True
    return _bridge.vjp(_BatchNorm, arrays, (0, 1, 2), *attributes)


def layer_norm(
    x: _ArrayLike,
    normalized_shape: int | _Sequence[int],
    weight: _ArrayLike | None = None,
    bias: _ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    channel_axis: int | None = None,
) -> _Array:
    """Standardize over the last axes, or over `channel_axis`, then scale and shift."""
    return layer_norm_vjp(x, normalized_shape, weight, bias, eps, channel_axis=channel_axis)[0]


def layer_norm_vjp(
    x: _ArrayLike,
    normalized_shape: int | _Sequence[int],
    weight: _ArrayLike | None = None,
    bias: _ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    channel_axis: int | None = None,
) -> tuple[_Array, _bridge.Pullback]:
    """`layer_norm`, and a pullback to `(dx, dweight, dbias)`."""
    attributes = _as_shape(normalized_shape), eps, channel_axis
    return _bridge.vjp(_LayerNorm, (x, weight, bias, None), (0, 1, 2), *attributes)


def rms_norm(
    x: _ArrayLike,
    normalized_shape: int | _Sequence[int],
    weight: _ArrayLike | None = None,
    eps: float | None = None,
    *,
    channel_axis: int | None = None,
) -> _Array:
    """Divide by the root mean square over the last axes, or over `channel_axis`, then scale."""
    return rms_norm_vjp(x, normalized_shape, weight, eps, channel_axis=channel_axis)[0]


def rms_norm_vjp(
    x: _ArrayLike,
    normalized_shape: int | _Sequence[int],
    weight: _ArrayLike | None = None,
    eps: float | None = None,
    *,
    channel_axis: int | None = None,
) -> tuple[_Array, _bridge.Pullback]:
    """`rms_norm`, and a pullback to `(dx, dweight)`."""
    attributes = _as_shape(normalized_shape), eps, channel_axis
    return _bridge.vjp(_RMSNorm, (x, weight, None, None), (0, 1), *attributes)


def add_layer_norm(
    x: _ArrayLike,
    residual: _ArrayLike,
    normalized_shape: int | _Sequence[int],
    weight: _ArrayLike | None = None,
    bias: _ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    channel_axis: int | None = None,
) -> tuple[_Array, _Array]:
    """`layer_norm(x + residual)` and `x + residual`, in one pass."""
    return add_layer_norm_vjp(
        x, residual, normalized_shape, weight, bias, eps, channel_axis=channel_axis
    )[0]


def add_layer_norm_vjp(
    x: _ArrayLike,
    residual: _ArrayLike,
    normalized_shape: int | _Sequence[int],
    weight: _ArrayLike | None = None,
    bias: _ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    channel_axis: int | None = None,
) -> tuple[tuple[_Array, _Array], _bridge.Pullback]:
    """`add_layer_norm`, and `pullback(dy, dtotal=None)` to `(dx, dresidual, dweight, dbias)`."""
    attributes = _as_shape(normalized_shape), eps, channel_axis
    return _bridge.vjp(_LayerNorm, (x, weight, bias, residual), (0, 3, 1, 2), *attributes)


def add_rms_norm(
    x: _ArrayLike,
    residual: _ArrayLike,
    normalized_shape: int | _Sequence[int],
    weight: _ArrayLike | None = None,
    eps: float | None = None,
    *,
    channel_axis: int | None = None,
) -> tuple[_Array, _Array]:
    """`rms_norm(x + residual)` and `x + residual`, in one pass."""
    return add_rms_norm_vjp(x, residual, normalized_shape, weight, eps, channel_axis=channel_axis)[
        0
    ]


def add_rms_norm_vjp(
    x: _ArrayLike,
    residual: _ArrayLike,
    normalized_shape: int | _Sequence[int],
    weight: _ArrayLike | None = None,
    eps: float | None = None,
    *,
    channel_axis: int | None = None,
) -> tuple[tuple[_Array, _Array], _bridge.Pullback]:
    """`add_rms_norm`, and `pullback(dy, dtotal=None)` to `(dx, dresidual, dweight)`."""
    attributes = _as_shape(normalized_shape), eps, channel_axis
    return _bridge.vjp(_RMSNorm, (x, weight, None, residual), (0, 3, 1), *attributes)


def local_response_norm(
    x: _ArrayLike,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    channel_axis: int = 1,
    convention: str = "torch",
) -> _Array:
    """Damp each value by the squares in a window of `size` neighbouring channels."""
    return local_response_norm_vjp(
        x, size, alpha, beta, k, channel_axis=channel_axis, convention=convention
    )[0]


def local_response_norm_vjp(
    x: _ArrayLike,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    channel_axis: int = 1,
    convention: str = "torch",
) -> tuple[_Array, _bridge.Pullback]:
    """`local_response_norm`, and a pullback to `(dx,)`."""
    return _bridge.vjp(
        _LocalResponseNorm, (x,), (0,), size, alpha, beta, k, channel_axis, convention
    )


def renorm(x: _ArrayLike, p: float, axis: int, max_norm: float) -> _Array:
    """Scale each slice along `axis` whose p-norm exceeds `max_norm` down to it."""
    return renorm_vjp(x, p, axis, max_norm)[0]


def renorm_vjp(
    x: _ArrayLike, p: float, axis: int, max_norm: float
) -> tuple[_Array, _bridge.Pullback]:
    """`renorm`, and a pullback to `(dx,)`."""
    return _bridge.vjp(_Renorm, (x,), (0,), p, axis, max_norm)


def weight_norm(v: _ArrayLike, g: _ArrayLike, axis: int | None = 0) -> _Array:
    """`g * v / norm(v)`, with the norm over every axis but `axis`, or over all for None."""
    return weight_norm_vjp(v, g, axis)[0]


def weight_norm_vjp(
    v: _ArrayLike, g: _ArrayLike, axis: int | None = 0
) -> tuple[_Array, _bridge.Pullback]:
    """`weight_norm`, and a pullback to `(dv, dg)`."""
    return _bridge.vjp(_WeightNorm, (v, g), (0, 1), axis)


def spectral_norm(
    weight: _ArrayLike,
    u: _Array,
    v: _Array,
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    *,
    axis: int = 0,
) -> _Array:
    """`weight` over its largest singular value. Power iteration updates `u` and `v` in place."""
    return spectral_norm_vjp(weight, u, v, n_power_iterations, eps, axis=axis)[0]


def spectral_norm_vjp(
    weight: _ArrayLike,
    u: _Array,
    v: _Array,
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    *,
    axis: int = 0,
) -> tuple[_Array, _bridge.Pullback]:
    """`spectral_norm`, and a pullback to `(dweight, None, None)`."""
    u, v = _spectral.iterate(weight, u, v, n_power_iterations, eps, axis)
    return _bridge.vjp(_SpectralNorm, (weight, u, v), (0, 1, 2), axis)
