"""Group norm: y = activation((x - mean) / sqrt(var + eps) * weight + bias)."""

import math
from dataclasses import dataclass
from typing import Any

from normkit._ops import checks
from normkit._ops.checks import ArraySpec, Refusal
from normkit._ops.layout import Fold, Order, Shape
from normkit._ops.operator import Array, Namespace, Operator

ACTIVATIONS = (None, "silu", "relu", "gelu", "gelu_tanh", "mish")


def _check_groups(num_groups: Any, channels: int) -> int:
    groups = checks.integer("num_groups", num_groups, minimum=1)
    if channels >= 0 and channels % groups != 0:
        raise Refusal("num_groups", f"is {groups}", f"a divisor of the {channels} channels")
    return groups


def check_layer(num_groups: Any, num_channels: Any, eps: Any, activation: Any) -> None:
    """What a layer can check when it is built."""
    _check_groups(num_groups, checks.integer("num_channels", num_channels, minimum=0))
    checks.finite("eps", eps)
    checks.choice("activation", activation, ACTIVATIONS)


@dataclass(frozen=True)
class GroupNorm(Operator):
    groups: int
    eps: float
    channel_axis: int
    activation: str | None

    name = "group_norm"
    family = "moments"
    arrays = ("x", "weight", "bias")
    neutral = (1.0, 0.0)

    @classmethod
    def check(
        cls,
        x: ArraySpec | None,
        weight: ArraySpec | None,
        bias: ArraySpec | None,
        num_groups: Any,
        eps: Any,
        channel_axis: Any,
        activation: Any,
    ) -> "GroupNorm":
        x = checks.float_array("x", x, lowest_rank=2)
        axis = checks.axis("channel_axis", channel_axis, len(x.shape), first=1)
        groups = _check_groups(num_groups, x.shape[axis])
        for name, parameter in (("weight", weight), ("bias", bias)):
            if parameter is not None:
                checks.parameter(name, parameter, x, (x.shape[axis],))
        activation = checks.choice("activation", activation, ACTIVATIONS)
        return cls(groups, checks.finite("eps", eps), axis, activation)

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
        return 2 * fold.batch * self.groups if fold.channels != 0 else 0

    def formula(self, xp: Namespace, x: Array, *parameters: Array) -> Array:
        weight, bias = parameters
        axis = self.channel_axis
        grouped = xp.split_axis(x, axis, self.groups)
        within = [a for a in range(1, x.ndim + 1) if a != axis]
        # The second subtraction removes the rounding error of the first mean.
        centered = grouped - xp.constant(xp.mean(grouped, within))
        centered = centered - xp.mean(centered, within)
        y = centered * xp.rsqrt(xp.mean(centered * centered, within) + self.eps)
        y = xp.reshape_like(y, x)
        per_channel = [x.shape[axis]] + [1] * (x.ndim - axis - 1)
        if weight is not None:
            y = y * weight.reshape(per_channel)
        if bias is not None:
            y = y + bias.reshape(per_channel)
        return xp.activate(y, self.activation)
