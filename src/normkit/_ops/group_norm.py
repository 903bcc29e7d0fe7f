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
        standard = xp.reshape_like(self._standardize(xp, x)[0], x)
        return xp.activate(self._affine(standard, *parameters), self.activation)

    def gradient_formula(
        self, xp: Namespace, dy: Array, x: Array, *parameters: Array
    ) -> list[Array]:
        grouped, inverse_std = self._standardize(xp, x)
        standard = xp.reshape_like(grouped, x)
        if self.activation is not None:
            dy = dy * xp.activation_slope(self._affine(standard, *parameters), self.activation)
        g = xp.reshape_like(self._affine(dy, parameters[0], None), grouped)
        within = self._within_group(x)
        dx = inverse_std * (g - xp.mean(g, within) - grouped * xp.mean(g * grouped, within))
        others = [a for a in range(x.ndim) if a != self.channel_axis]
        return [xp.reshape_like(dx, x), xp.sum(dy * standard, others), xp.sum(dy, others)]

    def _within_group(self, x: Array) -> list[int]:
        """The axes to reduce, once the channel axis is split into groups and their channels."""
        return [a for a in range(1, x.ndim + 1) if a != self.channel_axis]

    def _standardize(self, xp: Namespace, x: Array) -> tuple[Array, Array]:
        grouped, within = xp.split_axis(x, self.channel_axis, self.groups), self._within_group(x)
        # The second subtraction removes the rounding error of the first mean.
        centered = grouped - xp.constant(xp.mean(grouped, within))
        centered = centered - xp.mean(centered, within)
        inverse_std = xp.rsqrt(xp.mean(centered * centered, within) + self.eps)
        return centered * inverse_std, inverse_std

    def _affine(self, y: Array, weight: Array, bias: Array) -> Array:
        per_channel = [-1] + [1] * (y.ndim - self.channel_axis - 1)
        y = y if weight is None else y * weight.reshape(per_channel)
        return y if bias is None else y + bias.reshape(per_channel)
