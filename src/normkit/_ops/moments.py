"""What group, instance and batch norm share: statistics over positions, and padding."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from normkit._core import chain as chains
from normkit._core.layout import Fold, Order, Shape
from normkit._core.slots import CELLS, SAMPLES, Array, Arrays, ArraySpec, Namespace, Slot, Specs
from normkit._ops import checks
from normkit._ops.chained import Chained, Standardized
from normkit._ops.checks import Refusal

LENGTHS = {"lengths": Slot(SAMPLES, trained=False)}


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


class OverPositions(Chained):
    eps: float
    channel_axis: int

    pooled: ClassVar[bool] = False
    """Whether all samples share their statistics."""

    @abstractmethod
    def group_count(self, channels: int) -> int: ...

    def shapes(self, role: str, x: Shape) -> Sequence[Shape]:
        return [(x[0], x[self.channel_axis]) if role == CELLS else (x[self.channel_axis],)]

    def broadcast(self, role: str, array: Array, rank: int) -> Array:
        return per_channel(array, rank, self.channel_axis)

    def fold(self, arrays: Specs, order: Order) -> Fold | None:
        shape = arrays["x"].shape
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

    def masked(self, xp: Namespace, values: Array, arrays: Arrays) -> Array:
        return _masked(xp, values, self._mask(xp, arrays))

    def standardize(self, xp: Namespace, h: Array, arrays: Arrays) -> Standardized:
        mask = self._mask(xp, arrays)
        centered, _, variance = self._center(xp, h, mask)
        inverse_std = xp.rsqrt(variance + self.eps)
        grouped = centered * inverse_std

        def pull(gradient: Array) -> Array:
            g = xp.reshape_like(gradient, grouped)
            g = g - self._mean(xp, g, mask) - grouped * self._mean(xp, g * grouped, mask)
            return xp.reshape_like(inverse_std * g, h)

        return xp.reshape_like(grouped, h), pull

    def statistics_formula(self, xp: Namespace, arrays: Arrays) -> tuple[Array, Array]:
        before = self.chain(arrays, "float64").before
        h = chains.forward(xp, before, arrays["x"], self.reader(xp, arrays))
        return self._center(xp, h, None)[1:]

    def formula_given(self, xp: Namespace, arrays: Arrays, mean: Array, variance: Array) -> Array:
        """With statistics from elsewhere, each of shape (samples or 1, groups)."""
        read, chain = self.reader(xp, arrays), self.chain(arrays, "float64")
        h = chains.forward(xp, chain.before, arrays["x"], read)
        return chains.forward(xp, chain.after, self._given(xp, h, mean, variance)[0], read)

    def _given(self, xp: Namespace, h: Array, mean: Array, variance: Array) -> Standardized:
        grouped = xp.split_axis(h, self.channel_axis, mean.shape[-1])
        mean, variance = (per_channel(m, grouped.ndim, self.channel_axis) for m in (mean, variance))
        inverse_std = xp.rsqrt(variance + self.eps)
        standard = xp.reshape_like((grouped - mean) * inverse_std, h)
        return standard, lambda g: xp.reshape_like(xp.reshape_like(g, grouped) * inverse_std, h)

    def _mask(self, xp: Namespace, arrays: Arrays) -> Array:
        """True at the positions before each sample's length, or None if there is no padding."""
        if "lengths" not in arrays:
            return None
        valid = xp.indices(arrays["x"], 3 - self.channel_axis) < arrays["lengths"].reshape([-1, 1])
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


def _masked(xp: Namespace, values: Array, mask: Array) -> Array:
    return values if mask is None else xp.where(mask, values, 0.0)
