"""Group, instance and batch norm."""

from numpy.typing import ArrayLike, DTypeLike

from normkit import _ops
from normkit._core.activations import Choice
from normkit._ops import checks
from normkit._ops.parts import GroupStatistics
from normkit.numpy import _bridge, _parts
from normkit.numpy._bridge import Pullback, result_of
from normkit.numpy._memory import Array

_TRAINED = "x", "weight", "bias"


def group_norm_vjp(
    x: ArrayLike,
    num_groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    channel_axis: int = 1,
    activation: Choice = None,
    lengths: ArrayLike | None = None,
    modulation: tuple[ArrayLike, ArrayLike] | None = None,
    offset: ArrayLike | None = None,
    shortcut: ArrayLike | None = None,
    statistics: GroupStatistics | None = None,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
) -> tuple[Array, Pullback]:
    """`group_norm`, and a pullback to `(dx, dweight, dbias)`."""
    arrays = dict(x=x, weight=weight, bias=bias, offset=offset, shortcut=shortcut, lengths=lengths)
    arrays |= _bridge.unpack("group_norm", modulation)
    attributes = num_groups, eps, channel_axis, activation
    if statistics is None:
        return _bridge.vjp(_ops.GroupNorm, arrays, _TRAINED, attributes, out, out_dtype)
    with _bridge.refusals("group_norm"):
        checks.exclusive(statistics=statistics, lengths=lengths)
    return _parts.vjp(arrays, _TRAINED, attributes, statistics, out, out_dtype)


def group_statistics(
    x: ArrayLike,
    num_groups: int,
    previous: GroupStatistics | None = None,
    *,
    channel_axis: int = 1,
    offset: ArrayLike | None = None,
) -> GroupStatistics:
    """A part's statistics, merged with those of the parts before, for `group_norm(statistics=)`."""
    return _parts.accumulate(dict(x=x, offset=offset), num_groups, previous, channel_axis)


def instance_norm_vjp(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    training: bool = True,
    momentum: float = 0.1,
    channel_axis: int = 1,
    activation: Choice = None,
    lengths: ArrayLike | None = None,
    modulation: tuple[ArrayLike, ArrayLike] | None = None,
    offset: ArrayLike | None = None,
    shortcut: ArrayLike | None = None,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
) -> tuple[Array, Pullback]:
    """`instance_norm`, and a pullback to `(dx, dweight, dbias)`."""
    arrays = dict(x=x, weight=weight, bias=bias, offset=offset, shortcut=shortcut, lengths=lengths)
    arrays |= dict(running_mean=running_mean, running_var=running_var)
    arrays |= _bridge.unpack("instance_norm", modulation)
    attributes = training, momentum, eps, channel_axis, activation, True
    return _bridge.vjp(_ops.InstanceNorm, arrays, _TRAINED, attributes, out, out_dtype)


def batch_norm_vjp(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    training: bool = True,
    momentum: float = 0.1,
    channel_axis: int = 1,
    activation: Choice = None,
    shortcut: ArrayLike | None = None,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
) -> tuple[Array, Pullback]:
    """`batch_norm`, and a pullback to `(dx, dweight, dbias)`."""
    arrays = dict(x=x, weight=weight, bias=bias, shortcut=shortcut)
    arrays |= dict(running_mean=running_mean, running_var=running_var)
    attributes = training, momentum, eps, channel_axis, activation, True
    return _bridge.vjp(_ops.BatchNorm, arrays, _TRAINED, attributes, out, out_dtype)


group_norm = result_of(
    group_norm_vjp, "Standardize each sample's groups of channels, then scale and shift."
)
instance_norm = result_of(
    instance_norm_vjp,
    "Standardize each sample's channels. Training updates the running statistics in place.",
)
batch_norm = result_of(
    batch_norm_vjp,
    "Standardize each channel over the batch. Training updates the running statistics in place.",
)
