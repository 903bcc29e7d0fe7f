"""Instance norm and batch norm: statistics for each channel, and running averages of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from normkit._ops import checks, layout
from normkit._ops.checks import ArraySpec, Refusal
from normkit._ops.layout import Fold, Order, Shape
from normkit._ops.moments import ACTIVATIONS, RUNNING, Moments, check_lengths
from normkit._ops.operator import Array, Namespace


def check_layer(num_features: Any, eps: Any, momentum: Any, activation: Any) -> None:
    """What a layer can check when it is built."""
    checks.integer("num_features", num_features, minimum=0)
    checks.finite("eps", eps)
    checks.finite("momentum", 0 if momentum is None else momentum)
    checks.choice("activation", activation, ACTIVATIONS)


@dataclass(frozen=True)
class InstanceNorm(Moments):
    training: bool
    momentum: float  # the weight of the new value
    eps: float
    channel_axis: int
    activation: str | None
    unbiased: bool  # whether the running variance is, which takes two values

    name = "instance_norm"
    arrays = ("x", "weight", "bias", "lengths", *RUNNING)
    constants = ("lengths", *RUNNING)
    forward_only = RUNNING

    @classmethod
    def check(
        cls,
        x: ArraySpec | None,
        weight: ArraySpec | None,
        bias: ArraySpec | None,
        lengths: ArraySpec | None,
        mean: ArraySpec | None,
        variance: ArraySpec | None,
        training: Any,
        momentum: Any,
        eps: Any,
        channel_axis: Any,
        activation: Any,
        unbiased: bool,
    ) -> Self:
        x = checks.float_array("x", x, lowest_rank=2)
        axis = checks.axis("channel_axis", channel_axis, len(x.shape), first=1)
        checks.parameters(
            x, (x.shape[axis],), weight=weight, bias=bias, running_mean=mean, running_var=variance
        )
        check_lengths(lengths, x)
        training = checks.flag("training", training)
        for name, array, other in (RUNNING[0], mean, variance), (RUNNING[1], variance, mean):
            if array is None and (other is not None or not training):
                when = "beside the other running statistic" if training else "in evaluation"
                raise Refusal(name, "is None", f"an array {when}")
        reduced = [size for a, size in enumerate(x.shape) if a != axis and (a or cls.pooled)]
        if training and unbiased and lengths is None and all(size == 1 for size in reduced):
            expected = "more than 1 " + ("value per channel" if cls.pooled else "position")
            raise Refusal("x", f"has shape {x.shape}", f"{expected} in training")
        return cls(
            training,
            checks.finite("momentum", momentum),
            checks.finite("eps", eps, minimum=0 if cls.pooled else -math.inf),
            axis,
            checks.choice("activation", activation, ACTIVATIONS),
            unbiased,
        )

    @property
    def frozen(self) -> bool:
        return not self.training

    @property
    def updated(self) -> tuple[str, ...]:
        return RUNNING if self.training else ()

    def group_count(self, channels: int) -> int:
        return channels

    def restored(self, arrays: Sequence[Array], statistics: Array) -> Sequence[Array]:
        if self.training:
            return [*arrays[:-2], None, None]
        first = statistics.reshape([-1, arrays[0].shape[self.channel_axis], 2])[0]
        return [*arrays[:-2], first[:, 0], first[:, 1]]

    def running_formula(self, xp: Namespace, x: Array, *parameters: Array) -> list[Array]:
        """The running mean and variance after this input."""
        named = self._named(parameters)
        mask = self._mask(xp, x, named)
        _, mean, variance = self._center(xp, xp.constant(x), mask)
        mean, variance = (m.reshape([-1, x.shape[self.channel_axis]]) for m in (mean, variance))
        if mask is None:
            count = xp.count(x) / xp.count(mean)
        else:
            count = xp.sum(xp.cast_like(mask, x), [1, 2]).reshape([-1, 1])
        return self.blend(xp, mean, variance, count, [named[name] for name in RUNNING])

    def blend(
        self, xp: Namespace, mean: Array, variance: Array, count: Array, running: Sequence[Array]
    ) -> list[Array]:
        """Move the running statistics towards the average of the rows of two values or more."""
        count = xp.zeros_like(mean) + count
        counts, divisor = count > 1, count - int(self.unbiased)
        rows = xp.sum(xp.cast_like(counts, mean), [0])
        blended = []
        for old, new in zip(running, (mean, variance * count / divisor), strict=True):
            average = xp.sum(xp.where(counts, new, 0.0), [0]) / rows
            moved = (1 - self.momentum) * old + self.momentum * average
            blended.append(xp.where(rows[0] > 0, moved[0], old))
        return blended


@dataclass(frozen=True)
class BatchNorm(InstanceNorm):
    name = "batch_norm"
    pooled = True

    def fold(self, shape: Shape, order: Order) -> Fold:
        _, outer, channels, inner = layout.fold_around(shape, order, self.channel_axis)
        return Fold(outer, 1, channels, inner) if inner != 1 else Fold(1, outer, channels, 1)
