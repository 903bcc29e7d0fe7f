"""Group, instance and batch norm all have statistics over positions, which may be padded."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, Generic, NamedTuple, cast

from normkit._core.layout import CollapsedShape, Order, Shape
from normkit._core.slots import SAMPLE_CHANNELS, SAMPLES, ArraySpec, Slot, Specs
from normkit._ops import checks
from normkit._ops.chained import Chained, Standardized
from normkit._ops.checks import ArgumentError
from normkit._ops.namespace import Namespace, TensorT
from normkit._ops.rescaling import Rescaled, masked, rescaled

LENGTHS = {"lengths": Slot(SAMPLES, trained=False)}


def check_lengths(lengths: ArraySpec | None, x: ArraySpec) -> None:
    if lengths is None:
        return
    if not lengths.dtype.startswith(("int", "uint")):
        raise ArgumentError("lengths", f"has dtype {lengths.dtype}", "integers", wrong_type=True)
    if len(x.shape) != 3:
        raise ArgumentError(
            "lengths", f"is given for an input of {x.shape}", "an input of 3 dimensions"
        )
    checks.beside("lengths", lengths, x, x.shape[:1])


def check_length_list(lengths: object) -> list[int]:
    if not isinstance(lengths, list | tuple | range) and getattr(lengths, "ndim", None) != 1:
        found = f"is a {type(lengths).__name__}"
        raise ArgumentError("lengths", found, "an integer for each sample", wrong_type=True)
    return [checks.size("lengths", length) for length in cast("Iterable[object]", lengths)]


def check_length_values(lengths: Iterable[int], shape: Sequence[int], channel_axis: int) -> None:
    """Checks lengths that can be read without waiting for a device. Kernels clamp the others."""
    limit = shape[_position_axis(channel_axis)]
    for sample, length in zip(range(shape[0]), lengths, strict=False):
        if not 0 <= length <= limit:
            raise ArgumentError("lengths", f"is {length} for sample {sample}", f"0 to {limit}")


def per_channel(values: TensorT, rank: int, channel_axis: int) -> TensorT:
    """Reshapes a (C,) or an (N, C) array to broadcast against the input."""
    shape = [1] * rank
    shape[0] = -1 if values.ndim == 2 else 1
    shape[channel_axis] = values.shape[-1]
    return values.reshape(shape)


def join(counts: TensorT, means: TensorT, variances: TensorT) -> tuple[TensorT, TensorT]:
    """Returns the mean and variance of several parts together. Parts lie along the first axis.

    mean = Σ shares · means and variance = Σ shares · (variances + (means − mean)²), where
    shares = counts / total.
    """
    total = counts.sum(0)
    shares = counts / total.clip(min=1)  # Without any values, every share is 0 / 1.
    mean = (shares * means).sum(0)
    # A second step removes the rounding of the first, so that a constant group stays exact.
    mean = mean + (shares * (means - mean)).sum(0)
    return mean, (shares * (variances + (means - mean) ** 2)).sum(0)


class _Centered(NamedTuple, Generic[TensorT]):
    deviations: TensorT
    mean: TensorT
    variance: TensorT


class OverPositions(Chained):
    """A norm with a mean and a variance for each group of channels, over all positions."""

    eps: float
    channel_axis: int

    pooled: ClassVar[bool] = False
    """If this is true, all samples share their statistics."""

    @abstractmethod
    def group_count(self, channels: int) -> int: ...

    def channel_axes(self, rank: int) -> list[int]:
        return [self.channel_axis]

    def modulation_forms(self, x: Shape) -> list[tuple[Shape, str]]:
        return [((x[0], x[self.channel_axis]), SAMPLE_CHANNELS)]

    def collapse(self, arrays: Specs, order: Order) -> CollapsedShape | None:
        shape = arrays["x"].shape
        batch, channels = shape[0], shape[self.channel_axis]
        positions = math.prod(shape[1 : self.channel_axis] + shape[self.channel_axis + 1 :])
        moving = [axis for axis in order if shape[axis] != 1]
        if batch != 1 and moving[0] != 0:  # Each sample must be one run of memory.
            return None
        within_sample = [axis for axis in moving if axis != 0]
        if channels == 1 or within_sample[0] == self.channel_axis:
            return CollapsedShape(batch, outer=1, channels=channels, inner=positions)
        if within_sample[-1] == self.channel_axis:
            return CollapsedShape(batch, outer=positions, channels=channels, inner=1)
        return None

    def readable_order(self, shape: Shape) -> Order:
        return (0, self.channel_axis, *(a for a in range(1, len(shape)) if a != self.channel_axis))

    def masked(
        self, xp: Namespace[TensorT], values: TensorT, arrays: Mapping[str, TensorT]
    ) -> TensorT:
        return masked(xp, values, self._mask(xp, arrays))

    def standardize(
        self, xp: Namespace[TensorT], h: TensorT, arrays: Mapping[str, TensorT]
    ) -> Standardized[TensorT]:
        """Computes x_hat = (h − mean) · rstd, where rstd = 1 / sqrt(variance + eps).

        dh = rstd · (g − mean_g − x_hat · mean_g_x_hat), with the means of g and of g · x_hat.
        """
        mask = self._mask(xp, arrays)
        scaled = self._grouped(xp, h, mask)
        centered = self._center(xp, scaled.values, mask)
        rstd = xp.rsqrt(centered.variance + scaled.eps)
        x_hat = centered.deviations * rstd

        def pullback(gradient: TensorT) -> TensorT:
            g = xp.reshape_like(gradient, x_hat)
            mean_g = self._mean(xp, g, mask)
            mean_g_x_hat = self._mean(xp, g * x_hat, mask)
            return xp.reshape_like(rstd * (g - mean_g - x_hat * mean_g_x_hat) * scaled.unit, h)

        return Standardized(xp.reshape_like(x_hat, h), pullback)

    def statistics_formula(
        self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT]
    ) -> tuple[TensorT, TensorT]:
        """Returns each group's mean and biased variance."""
        (h,) = self.evaluate(xp, [self.expressions.before], arrays)
        return self._moments(xp, h, None)

    def formula_given(
        self,
        xp: Namespace[TensorT],
        arrays: Mapping[str, TensorT],
        mean: TensorT,
        variance: TensorT,
    ) -> TensorT:
        """Computes the result from given statistics, each of shape (samples or 1, groups)."""
        fusion = self.expressions
        (h,) = self.evaluate(xp, [fusion.before], arrays)
        return self.after_norm(xp, fusion, arrays, h, self._given(xp, h, mean, variance).x_hat)

    def _given(
        self, xp: Namespace[TensorT], h: TensorT, mean: TensorT, variance: TensorT
    ) -> Standardized[TensorT]:
        """Standardizes with statistics that do not depend on h, so that dh = g · rstd."""
        grouped = xp.split_axis(h, self.channel_axis, mean.shape[-1])
        mean = per_channel(mean, grouped.ndim, self.channel_axis)
        variance = per_channel(variance, grouped.ndim, self.channel_axis)
        rstd = xp.rsqrt(variance + self.eps)
        # The difference of two finite values may overflow. That of their halves cannot.
        x_hat = xp.reshape_like((grouped * 0.5 - mean * 0.5) * (2 * rstd), h)

        def pullback(g: TensorT) -> TensorT:
            return xp.reshape_like(xp.reshape_like(g, grouped) * rstd, h)

        return Standardized(x_hat, pullback)

    def _mask(self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT]) -> TensorT | None:
        """Marks the positions before each sample's length. Without padding it returns None."""
        if "lengths" not in arrays:
            return None
        positions = xp.indices(arrays["x"], _position_axis(self.channel_axis))
        return _with_axis(positions < arrays["lengths"].reshape([-1, 1]), self.channel_axis)

    def _mean(self, xp: Namespace[TensorT], grouped: TensorT, mask: TensorT | None) -> TensorT:
        """Averages each group of a tensor whose channel axis is split into groups and members."""
        axes = self._reduced_axes(grouped)
        if mask is None:
            return xp.mean(grouped, axes)
        mask = _with_axis(mask, self.channel_axis)
        share = xp.mean(xp.cast_like(mask, grouped), axes)
        return xp.mean(masked(xp, grouped, mask), axes) / xp.where(share > 0, share, 1.0)

    def _reduced_axes(self, grouped: TensorT) -> list[int]:
        return [a for a in range(0 if self.pooled else 1, grouped.ndim) if a != self.channel_axis]

    def _grouped(
        self, xp: Namespace[TensorT], x: TensorT, mask: TensorT | None
    ) -> Rescaled[TensorT]:
        groups = self.group_count(x.shape[self.channel_axis])
        grouped = xp.split_axis(masked(xp, x, mask), self.channel_axis, groups)
        if mask is not None:
            mask = _with_axis(mask, self.channel_axis)
        axes = self._reduced_axes(grouped)
        return rescaled(xp, grouped, axes, self.eps, centered=True, mask=mask)

    def _moments(
        self, xp: Namespace[TensorT], x: TensorT, mask: TensorT | None
    ) -> tuple[TensorT, TensorT]:
        """Returns each group's mean and variance."""
        scaled = self._grouped(xp, x, mask)
        centered = self._center(xp, scaled.values, mask)
        unit = scaled.unit
        return centered.mean / unit + scaled.origin, centered.variance / unit / unit

    def _center(
        self, xp: Namespace[TensorT], grouped: TensorT, mask: TensorT | None
    ) -> _Centered[TensorT]:
        # The second subtraction removes the rounding error of the first mean.
        rough = xp.constant(self._mean(xp, grouped, mask))
        rest = self._mean(xp, grouped - rough, mask)
        deviations = grouped - rough - rest
        return _Centered(deviations, rough + rest, self._mean(xp, deviations * deviations, mask))


def _position_axis(channel_axis: int) -> int:
    """An input with lengths is (N, C, L) or (N, L, C)."""
    return 2 if channel_axis == 1 else 1


def _with_axis(mask: TensorT, channel_axis: int) -> TensorT:
    """Inserts an axis of size 1 in the channels' place."""
    return mask[:, None] if channel_axis == 1 else mask[:, :, None]
