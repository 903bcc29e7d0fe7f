"""What group, instance and batch norm share.

y = activation(((x - mean) / sqrt(var + eps) * weight + bias) * (1 + scale) + shift), and zero in
the padding. The statistics that a forward pass keeps are (mean, var) for each group.
"""

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from normkit._ops import checks
from normkit._ops.checks import ArraySpec, Refusal
from normkit._ops.layout import Fold, Order, Shape
from normkit._ops.operator import Array, Namespace, Operator

ACTIVATIONS = (None, "silu", "relu", "gelu", "gelu_tanh", "mish")
RUNNING = "running_mean", "running_var"


def check_lengths(lengths: ArraySpec | None, x: ArraySpec) -> None:
    if lengths is None:
        return
    if not lengths.dtype.startswith(("int", "uint")):
        raise Refusal("lengths", f"has dtype {lengths.dtype}", "integers", wrong_type=True)
    if len(x.shape) != 3:
        raise Refusal("lengths", f"is given for an input of {x.shape}", "an input of 3 dimensions")
    checks.beside("lengths", lengths, x, x.shape[:1])


def check_length_list(lengths: Any) -> list[int]:
    if not isinstance(lengths, list | tuple | range) and getattr(lengths, "ndim", None) != 1:
        found = f"is a {type(lengths).__name__}"
        raise Refusal("lengths", found, "an integer for each sample", wrong_type=True)
    return [checks.size("lengths", length) for length in lengths]


def check_length_values(lengths: Iterable[int], shape: Sequence[int], channel_axis: int) -> None:
    """For lengths that can be read without waiting for a device. Kernels clamp the others."""
    limit = shape[3 - channel_axis]
    for sample, length in zip(range(shape[0]), lengths, strict=False):
        if not 0 <= length <= limit:
            raise Refusal("lengths", f"is {length} for sample {sample}", f"0 to {limit}")


def per_channel(values: Array, rank: int, channel_axis: int) -> Array:
    """A (C,) or an (N, C) array, shaped to broadcast against the input."""
    shape = [1] * rank
    shape[0] = -1 if values.ndim == 2 else 1
    shape[channel_axis] = values.shape[-1]
    return values.reshape(shape)


def join(counts: Array, means: Array, variances: Array) -> tuple[Array, Array]:
    """The mean and variance of several parts together. Parts lie along the first axis."""
    total = counts.sum(0)
    shares = counts / (total + (total == 0))
    mean = (shares * means).sum(0)
    # A second step removes the rounding of the first, so that a constant group stays exact.
    mean = mean + (shares * (means - mean)).sum(0)
    return mean, (shares * (variances + (means - mean) ** 2)).sum(0)


class Moments(Operator):
    eps: float
    channel_axis: int
    activation: str | None

    family = "moments"
    constants: ClassVar[tuple[str, ...]] = ("lengths",)
    pooled: ClassVar[bool] = False
    """Whether all samples share their statistics."""

    @property
    def frozen(self) -> bool:
        """Whether the running statistics stand in for the input's."""
        return False

    @abstractmethod
    def group_count(self, channels: int) -> int: ...

    def fold(self, shape: Shape, order: Order) -> Fold | None:
        batch, channels = shape[0], shape[self.channel_axis]
        positions = math.prod(shape[1 : self.channel_axis] + shape[self.channel_axis + 1 :])
        moving = [axis for axis in order if shape[axis] != 1]
        if batch != 1 and moving.pop(0) != 0:
            return None
        if channels == 1 or moving[0] == self.channel_axis:
            return Fold(batch, 1, channels, positions)
        return Fold(batch, positions, channels, 1) if moving[-1] == self.channel_axis else None

    def readable_order(self, shape: Shape) -> Order:
        return (0, self.channel_axis, *(a for a in range(1, len(shape)) if a != self.channel_axis))

    def statistics_size(self, fold: Fold) -> int:
        groups = self.group_count(fold.channels) if fold.channels != 0 else 0
        return 2 * groups * (1 if self.pooled else fold.batch)

    def formula(self, xp: Namespace, x: Array, *parameters: Array) -> Array:
        named = self._named(parameters)
        mask = self._mask(xp, x, named)
        standard = xp.reshape_like(self._standardize(xp, x, mask, named)[0], x)
        return _masked(xp, self._finish(xp, standard, named), mask)

    def statistics_formula(self, xp: Namespace, x: Array) -> tuple[Array, Array]:
        return self._center(xp, x, None)[1:]

    def formula_given(
        self, xp: Namespace, x: Array, mean: Array, variance: Array, *parameters: Array
    ) -> Array:
        """With statistics from elsewhere, each of shape (samples or 1, groups)."""
        grouped = xp.split_axis(x, self.channel_axis, mean.shape[1])
        mean, variance = (per_channel(m, grouped.ndim, self.channel_axis) for m in (mean, variance))
        standard = xp.reshape_like((grouped - mean) * xp.rsqrt(variance + self.eps), x)
        return self._finish(xp, standard, self._named(parameters))

    def gradient_formula(
        self, xp: Namespace, dy: Array, x: Array, *parameters: Array
    ) -> list[Array]:
        named = self._named(parameters)
        mask = self._mask(xp, x, named)
        grouped, inverse_std = self._standardize(xp, x, mask, named)
        standard, dy = xp.reshape_like(grouped, x), _masked(xp, dy, mask)
        z = self.affine(standard, named["weight"], named["bias"])
        if self.activation is not None:
            modulated = self.modulate(z, named.get("scale"), named.get("shift"))
            dy = dy * xp.activation_slope(modulated, self.activation)
        positions = [a for a in range(1, x.ndim) if a != self.channel_axis]
        found = {"scale": xp.sum(dy * z, positions), "shift": xp.sum(dy, positions)}
        dy = self.modulate(dy, named.get("scale"), None)
        found["weight"] = xp.sum(dy * standard, [0, *positions])
        found["bias"] = xp.sum(dy, [0, *positions])
        g = xp.reshape_like(self.affine(dy, named["weight"], None), grouped)
        if not self.frozen:
            g = g - self._mean(xp, g, mask) - grouped * self._mean(xp, g * grouped, mask)
        dx = _masked(xp, xp.reshape_like(inverse_std * g, x), mask)
        return [dx, *(found.get(name) for name in self.arrays[1:])]

    def affine(self, y: Array, weight: Array, bias: Array) -> Array:
        y = y if weight is None else y * per_channel(weight, y.ndim, self.channel_axis)
        return y if bias is None else y + per_channel(bias, y.ndim, self.channel_axis)

    def modulate(self, y: Array, scale: Array, shift: Array) -> Array:
        return self.affine(y, None if scale is None else 1 + scale, shift)

    def _finish(self, xp: Namespace, standard: Array, named: dict[str, Any]) -> Array:
        z = self.affine(standard, named["weight"], named["bias"])
        return xp.activate(
            self.modulate(z, named.get("scale"), named.get("shift")), self.activation
        )

    def _named(self, parameters: Sequence[Array]) -> dict[str, Any]:
        return dict(zip(self.arrays[1:], parameters, strict=True))

    def _mask(self, xp: Namespace, x: Array, named: dict[str, Any]) -> Array:
        """True at the positions before each sample's length, or None if there is no padding."""
        if named.get("lengths") is None:
            return None
        valid = xp.indices(x, 3 - self.channel_axis) < named["lengths"].reshape([-1, 1])
        return valid.unsqueeze(self.channel_axis)

    def _mean(self, xp: Namespace, grouped: Array, mask: Array) -> Array:
        """Over each group, once the channel axis is split into groups and their channels."""
        axes = [a for a in range(0 if self.pooled else 1, grouped.ndim) if a != self.channel_axis]
        if mask is None:
            return xp.mean(grouped, axes)
        mask = mask.unsqueeze(self.channel_axis)
        share = xp.mean(xp.cast_like(mask, grouped), axes)
        return xp.mean(_masked(xp, grouped, mask), axes) / xp.where(share > 0, share, 1.0)

    def _center(self, xp: Namespace, x: Array, mask: Array) -> tuple[Array, Array, Array]:
        """The grouped input less its mean, that mean, and the variance."""
        groups = self.group_count(x.shape[self.channel_axis])
        grouped = xp.split_axis(_masked(xp, x, mask), self.channel_axis, groups)
        # The second subtraction removes the rounding error of the first mean.
        rough = xp.constant(self._mean(xp, grouped, mask))
        rest = self._mean(xp, grouped - rough, mask)
        centered = grouped - rough - rest
        return centered, rough + rest, self._mean(xp, centered * centered, mask)

    def _standardize(
        self, xp: Namespace, x: Array, mask: Array, named: dict[str, Any]
    ) -> tuple[Array, Array]:
        if self.frozen:
            axis = self.channel_axis
            mean, variance = (per_channel(xp.constant(named[n]), x.ndim + 1, axis) for n in RUNNING)
            centered = _masked(xp, x, mask).unsqueeze(axis + 1) - mean
        else:
            centered, _, variance = self._center(xp, x, mask)
        inverse_std = xp.rsqrt(variance + self.eps)
        return centered * inverse_std, inverse_std


def _masked(xp: Namespace, values: Array, mask: Array) -> Array:
    return values if mask is None else xp.where(mask, values, 0.0)
