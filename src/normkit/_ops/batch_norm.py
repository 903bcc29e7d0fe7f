"""Instance norm and batch norm: statistics for each channel, and running averages of them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

from normkit._core import layout
from normkit._core.layout import CollapsedShape, Order
from normkit._core.moment_formulas import running_average
from normkit._core.problem import Moments
from normkit._core.slots import CHANNELS, Slot, Specs
from normkit._ops import checks
from normkit._ops.chained import SLOTS, Standardized
from normkit._ops.checks import ArgumentError
from normkit._ops.moments import LENGTHS, OverPositions, check_lengths
from normkit._ops.namespace import Namespace, TensorT

RUNNING = dict.fromkeys(("running_mean", "running_var"), Slot(CHANNELS, trained=False, state=True))


def check_layer(num_features: object, eps: object, momentum: object, activation: object) -> None:
    """Checks the arguments that a layer knows when it is built."""
    checks.integer("num_features", num_features, minimum=0)
    checks.finite("eps", eps)
    checks.finite("momentum", 0 if momentum is None else momentum)
    checks.activation(activation)


@dataclass(frozen=True)
class InstanceNorm(OverPositions):
    """Each sample and channel has its statistics. In evaluation, the running ones stand in."""

    training: bool
    momentum: float  # This is the weight of the new value.
    eps: float
    channel_axis: int
    unbiased: bool  # An unbiased running variance needs two values.

    name = "instance_norm"
    slots = SLOTS | LENGTHS | RUNNING

    @classmethod
    def check_norm(
        cls,
        arrays: Specs,
        *,
        training: object,
        momentum: object,
        eps: object,
        channel_axis: object = 1,
        unbiased: bool = True,
    ) -> Self:
        x = checks.float_array("x", arrays.get("x"), lowest_rank=2)
        op = cls(
            training=checks.flag("training", training),
            momentum=checks.finite("momentum", momentum),
            eps=checks.finite("eps", eps, minimum=0 if cls.pooled else -math.inf),
            channel_axis=checks.axis("channel_axis", channel_axis, len(x.shape), first=1),
            unbiased=unbiased,
        )
        for name in RUNNING:
            if name in arrays:
                checks.parameter(name, arrays[name], x, (x.shape[op.channel_axis],))
        check_lengths(arrays.get("lengths"), x)
        missing = [name for name in RUNNING if name not in arrays]
        if len(missing) == 1 or (missing and not op.training):
            when = "beside the other running statistic" if op.training else "in evaluation"
            raise ArgumentError(missing[0], "is None", f"an array {when}")
        reduced = [a for a in range(0 if cls.pooled else 1, len(x.shape)) if a != op.channel_axis]
        needs_two_values = op.training and unbiased and "lengths" not in arrays
        if needs_two_values and all(x.shape[axis] == 1 for axis in reduced):
            expected = "more than 1 " + ("value per channel" if cls.pooled else "position")
            raise ArgumentError("x", f"has shape {x.shape}", f"{expected} in training")
        return op

    def group_count(self, channels: int) -> int:
        return channels

    def reduction(self, arrays: Specs, collapsed: CollapsedShape) -> Moments:
        return Moments(
            groups=collapsed.channels,
            eps=self.eps,
            pooled=self.pooled,
            frozen=not self.training,
            momentum=self.momentum,
            unbiased=self.unbiased,
        )

    def updated(self, arrays: Collection[str]) -> tuple[str, ...]:
        return tuple(name for name in RUNNING if self.training and name in arrays)

    def standardize(
        self, xp: Namespace[TensorT], h: TensorT, arrays: Mapping[str, TensorT]
    ) -> Standardized[TensorT]:
        if self.training:
            return super().standardize(xp, h, arrays)
        if "statistics" not in arrays:
            mean, variance = xp.constant(arrays["running_mean"]), xp.constant(arrays["running_var"])
            return self._given(xp, h, mean, variance)
        # The running statistics may have moved on since the forward pass.
        kept = arrays["statistics"].reshape([-1, h.shape[self.channel_axis], 2])[0]
        return self._given(xp, h, mean=kept[:, 0], variance=kept[:, 1])

    def update(
        self, xp: Namespace[TensorT], h: TensorT, arrays: Mapping[str, TensorT]
    ) -> dict[str, TensorT]:
        if not self.updated(arrays):
            return {}
        mask = self._mask(xp, arrays)
        mean, variance = self._moments(xp, xp.constant(h), mask)
        by_channel = [-1, h.shape[self.channel_axis]]
        mean, variance = mean.reshape(by_channel), variance.reshape(by_channel)
        if mask is None:
            count = xp.count(h) / xp.count(mean)
        else:
            count = xp.sum(xp.cast_like(mask, h), [1, 2]).reshape([-1, 1])
        return self.blend(xp, mean, variance, count, arrays)

    def blend(
        self,
        xp: Namespace[TensorT],
        mean: TensorT,
        variance: TensorT,
        count: TensorT | float,
        arrays: Mapping[str, TensorT],
    ) -> dict[str, TensorT]:
        """Returns (1 − momentum) · running + momentum · average, for the mean and the variance.

        Both are (samples or 1, channels). The average is over the rows whose `count` is above 1.
        """
        counts = xp.zeros_like(mean) + count
        is_used = counts > 1
        divisor = counts - (1 if self.unbiased else 0)
        used_rows = xp.sum(xp.cast_like(is_used, mean), [0])
        measured = {"running_mean": mean, "running_var": variance * counts / divisor}
        blended = {}
        for name, new in measured.items():
            average = xp.sum(xp.where(is_used, new, 0.0), [0]) / used_rows
            running = xp.constant(arrays[name])
            moved = running_average(running, average, self.momentum)
            blended[name] = xp.where(used_rows[0] > 0, moved[0], running)
        return blended


@dataclass(frozen=True)
class BatchNorm(InstanceNorm):
    """Each channel has its statistics, which all samples share."""

    name = "batch_norm"
    slots = SLOTS | RUNNING
    pooled = True

    def collapse(self, arrays: Specs, order: Order) -> CollapsedShape | None:
        if self.varies_by_sample:  # Then the batch must be the real one.
            return super().collapse(arrays, order)
        around = layout.collapse_around(arrays["x"].shape, order, self.channel_axis)
        if around.inner == 1:
            return around
        # With positions inside the channels, whatever lies outside them counts as samples.
        return around._replace(batch=around.outer, outer=1)
