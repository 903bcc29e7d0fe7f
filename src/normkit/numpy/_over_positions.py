"""The public functions over positions: group, instance and batch norm."""

from numpy.typing import ArrayLike, DTypeLike

from normkit import _ops
from normkit._core.activations import Choice
from normkit._docstrings import documented
from normkit._ops import checks
from normkit._ops.parts import GroupStatistics
from normkit.numpy import _bridge, _parts
from normkit.numpy._arguments import Given, argument_errors, modulation_arrays
from normkit.numpy._memory import Array
from normkit.numpy._pullbacks import Pullback
from normkit.numpy._signatures import result_of

_POSITIONAL = "x", "weight", "bias"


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
    statistics: GroupStatistics[Array] | None = None,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
) -> tuple[Array, Pullback]:
    """Returns the result of `group_norm`, and a pullback to `(dx, dweight, dbias)`.

    >>> y, pullback = group_norm_vjp(np.ones((2, 6, 5)), 3, np.ones(6))
    >>> dx, dweight, dbias = pullback(np.ones_like(y))
    """
    arrays = dict(x=x, weight=weight, bias=bias, offset=offset, shortcut=shortcut, lengths=lengths)
    arrays |= modulation_arrays("group_norm", modulation)
    attributes = {
        "groups": num_groups,
        "eps": eps,
        "channel_axis": channel_axis,
        "activation": activation,
    }
    if statistics is None:
        return _bridge.vjp(_ops.GroupNorm, arrays, _POSITIONAL, attributes, out, out_dtype)
    with argument_errors("group_norm"):
        checks.exclusive(statistics=statistics, lengths=lengths)
    return _parts.vjp(arrays, _POSITIONAL, attributes, statistics, out, out_dtype)


@result_of(group_norm_vjp)
def group_norm() -> None:
    """Standardizes each sample's groups of channels, and then scales and shifts each channel.

    >>> group_norm(np.ones((2, 5, 5, 6)), 3, channel_axis=-1, activation="silu").shape
    (2, 5, 5, 6)
    """


@documented("group_statistics")
def group_statistics(
    x: ArrayLike,
    num_groups: int,
    previous: GroupStatistics[Array] | None = None,
    *,
    channel_axis: int = 1,
    offset: ArrayLike | None = None,
) -> GroupStatistics[Array]:
    """Adds one part of an image to the statistics so far, for `group_norm(statistics=)`.

    >>> top = group_statistics(np.zeros((1, 4, 2, 8)), 2)
    >>> group_statistics(np.ones((1, 4, 2, 8)), 2, top).mean
    array([[0.5, 0.5]])
    """
    return _parts.accumulate(dict(x=x, offset=offset), num_groups, previous, channel_axis)


def _training_and_momentum(
    function: str, arrays: Given, training: bool | None, momentum: float | None
) -> tuple[bool, float]:
    """Fills in both defaults, unless that would update running statistics unasked."""
    has_running = arrays["running_mean"] is not None and arrays["running_var"] is not None
    if has_running and training is None and momentum is None:
        raise ValueError(
            f"{function}: training is None beside running statistics, expected training=False to "
            "normalize with them, or training=True or a momentum to update them in place"
        )
    training = True if training is None else training
    momentum = 0.1 if momentum is None else momentum
    return training, momentum


def instance_norm_vjp(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    training: bool | None = None,
    momentum: float | None = None,
    channel_axis: int = 1,
    activation: Choice = None,
    lengths: ArrayLike | None = None,
    modulation: tuple[ArrayLike, ArrayLike] | None = None,
    offset: ArrayLike | None = None,
    shortcut: ArrayLike | None = None,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
) -> tuple[Array, Pullback]:
    """Returns the result of `instance_norm`, and a pullback to `(dx, dweight, dbias)`.

    >>> y, pullback = instance_norm_vjp(np.ones((2, 6, 5)), np.ones(6))
    >>> dx, dweight, dbias = pullback(np.ones_like(y))
    """
    arrays = dict(x=x, weight=weight, bias=bias, offset=offset, shortcut=shortcut, lengths=lengths)
    arrays |= dict(running_mean=running_mean, running_var=running_var)
    arrays |= modulation_arrays("instance_norm", modulation)
    training, momentum = _training_and_momentum("instance_norm", arrays, training, momentum)
    attributes = {
        "training": training,
        "momentum": momentum,
        "eps": eps,
        "channel_axis": channel_axis,
        "activation": activation,
    }
    return _bridge.vjp(_ops.InstanceNorm, arrays, _POSITIONAL, attributes, out, out_dtype)


@result_of(instance_norm_vjp)
def instance_norm() -> None:
    """Standardizes each channel of each sample.

    Beside running statistics, a call must give `training` or a `momentum` (0.1 by default).

    >>> instance_norm([[[1.0, 3.0, 9.0]]], lengths=[2]).round(3)
    array([[[-1.,  1.,  0.]]])
    """


def batch_norm_vjp(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    training: bool | None = None,
    momentum: float | None = None,
    channel_axis: int = 1,
    activation: Choice = None,
    shortcut: ArrayLike | None = None,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
) -> tuple[Array, Pullback]:
    """Returns the result of `batch_norm`, and a pullback to `(dx, dweight, dbias)`.

    >>> y, pullback = batch_norm_vjp(np.ones((2, 6, 5)), np.ones(6))
    >>> dx, dweight, dbias = pullback(np.ones_like(y))
    """
    arrays = dict(x=x, weight=weight, bias=bias, shortcut=shortcut)
    arrays |= dict(running_mean=running_mean, running_var=running_var)
    training, momentum = _training_and_momentum("batch_norm", arrays, training, momentum)
    attributes = {
        "training": training,
        "momentum": momentum,
        "eps": eps,
        "channel_axis": channel_axis,
        "activation": activation,
    }
    return _bridge.vjp(_ops.BatchNorm, arrays, _POSITIONAL, attributes, out, out_dtype)


@result_of(batch_norm_vjp)
def batch_norm() -> None:
    """Standardizes each channel over the whole batch.

    Beside running statistics, a call must give `training` or a `momentum` (0.1 by default).

    >>> batch_norm([[1.0], [3.0]]).ravel().round(3)
    array([-1.,  1.])
    """
