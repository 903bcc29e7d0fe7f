"""Instance norm and batch norm: statistics for each channel, and running averages of them."""

import math
from dataclasses import dataclass
from typing import Any, Self

from normkit._core import layout
from normkit._core.activations import Choice
from normkit._core.layout import Fold, Order
from normkit._core.problem import Moments
from normkit._core.slots import CHANNELS, ELEMENTS, Array, Arrays, Namespace, Slot, Specs
from normkit._ops import checks, group_norm
from normkit._ops.chained import AFFINE, Standardized
from normkit._ops.checks import Refusal
from normkit._ops.moments import OverPositions, check_lengths
from normkit._ops.operator import INPUT

RUNNING = dict.fromkeys(("running_mean", "running_var"), Slot(CHANNELS, trained=False, state=True))


def check_layer(num_features: Any, eps: Any, momentum: Any, activation: Any) -> None:
    """What a layer can check when it is built."""
    checks.integer("num_features", num_features, minimum=0)
    checks.finite("eps", eps)
    checks.finite("momentum", 0 if momentum is None else momentum)
    checks.activation(activation)


@dataclass(frozen=True)
class InstanceNorm(OverPositions):
    training: bool
    momentum: float  # the weight of the new value
    eps: float
    channel_axis: int
    activation: Choice
    unbiased: bool  # whether the running variance is, which takes two values

    name = "instance_norm"
    slots = group_norm.SLOTS | RUNNING

    @classmethod
    def check(
        cls,
        arrays: Specs,
        training: Any,
        momentum: Any,
        eps: Any,
        channel_axis: Any,
        activation: Any,
        unbiased: bool,
    ) -> Self:
        x = checks.float_array("x", arrays.get("x"), lowest_rank=2)
        op = cls(
            checks.flag("training", training),
            checks.finite("momentum", momentum),
            checks.finite("eps", eps, minimum=0 if cls.pooled else -math.inf),
            checks.axis("channel_axis", channel_axis, len(x.shape), first=1),
            checks.activation(activation),
            unbiased,
        )
        op.check_arrays(arrays)
        check_lengths(arrays.get("lengths"), x)
        missing = [name for name in RUNNING if name not in arrays]
        if len(missing) == 1 or (missing and not op.training):
            when = "beside the other running statistic" if op.training else "in evaluation"
            raise Refusal(missing[0], "is None", f"an array {when}")
        axis = op.channel_axis
        reduced = [size for a, size in enumerate(x.shape) if a != axis and (a or cls.pooled)]
        if op.training and unbiased and "lengths" not in arrays and all(n == 1 for n in reduced):
            expected = "more than 1 " + ("value per channel" if cls.pooled else "position")
            raise Refusal("x", f"has shape {x.shape}", f"{expected} in training")
        return op

    def group_count(self, channels: int) -> int:
        return channels

    def reduction(self, arrays: Specs, fold: Fold) -> Moments:
        frozen = not self.training
        return Moments(fold.channels, self.eps, self.pooled, frozen, self.momentum, self.unbiased)

    def updated(self, arrays: Arrays) -> tuple[str, ...]:
        return tuple(name for name in RUNNING if self.training and name in arrays)

    def standardize(self, xp: Namespace, h: Array, arrays: Arrays) -> Standardized:
        if self.training:
            return super().standardize(xp, h, arrays)
        if "statistics" not in arrays:
            return self._given(xp, h, *(xp.constant(arrays[name]) for name in RUNNING))
        # The running statistics may have moved on since the forward pass.
        first = arrays["statistics"].reshape([-1, h.shape[self.channel_axis], 2])[0]
        return self._given(xp, h, first[:, 0], first[:, 1])

    def update(self, xp: Namespace, h: Array, arrays: Arrays) -> dict[str, Array]:
        if not self.updated(arrays):
            return {}
        mask = self._mask(xp, arrays)
        _, mean, variance = self._center(xp, xp.constant(h), mask)
        mean, variance = (m.reshape([-1, h.shape[self.channel_axis]]) for m in (mean, variance))
        if mask is None:
            count = xp.count(h) / xp.count(mean)
        else:
            count = xp.sum(xp.cast_like(mask, h), [1, 2]).reshape([-1, 1])
        return self.blend(xp, mean, variance, count, arrays)

    def blend(
        self, xp: Namespace, mean: Array, variance: Array, count: Array, arrays: Arrays
    ) -> dict[str, Array]:
        """Move the running statistics towards the average of the rows of two values or more."""
        count = xp.zeros_like(mean) + count
        counts, divisor = count > 1, count - int(self.unbiased)
        rows = xp.sum(xp.cast_like(counts, mean), [0])
        blended = {}
        for name, new in zip(RUNNING, (mean, variance * count / divisor), strict=True):
            average, old = xp.sum(xp.where(counts, new, 0.0), [0]) / rows, xp.constant(arrays[name])
            moved = (1 - self.momentum) * old + self.momentum * average
            blended[name] = xp.where(rows[0] > 0, moved[0], old)
        return blended


@dataclass(frozen=True)
class BatchNorm(InstanceNorm):
    name = "batch_norm"
    slots = INPUT | AFFINE | {"shortcut": Slot(ELEMENTS)} | RUNNING
    pooled = True

    def fold(self, arrays: Specs, order: Order) -> Fold:
        _, outer, channels, inner = layout.fold_around(arrays["x"].shape, order, self.channel_axis)
        return Fold(outer, 1, channels, inner) if inner != 1 else Fold(1, outer, channels, 1)
