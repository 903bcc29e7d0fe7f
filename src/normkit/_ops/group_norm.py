"""Group norm: statistics for each sample, over a group of channels and all positions."""

from dataclasses import dataclass
from typing import Self

from normkit._core.layout import CollapsedShape
from normkit._core.problem import Moments, Reduction, Rows
from normkit._core.slots import CHANNELS, Specs
from normkit._ops import checks
from normkit._ops.chained import SLOTS
from normkit._ops.checks import ArgumentError
from normkit._ops.moments import LENGTHS, OverPositions, check_lengths


def _check_groups(num_groups: object, channels: int) -> int:
    groups = checks.integer("num_groups", num_groups, minimum=1)
    if channels >= 0 and channels % groups != 0:
        raise ArgumentError("num_groups", f"is {groups}", f"a divisor of the {channels} channels")
    return groups


def check_layer(num_groups: object, num_channels: object, eps: object, activation: object) -> None:
    """Checks the arguments that a layer knows when it is built."""
    _check_groups(num_groups, checks.integer("num_channels", num_channels, minimum=0))
    checks.finite("eps", eps)
    checks.activation(activation)


@dataclass(frozen=True)
class GroupNorm(OverPositions):
    groups: int
    eps: float
    channel_axis: int

    name = "group_norm"
    slots = SLOTS | LENGTHS

    @classmethod
    def check_norm(
        cls, arrays: Specs, *, groups: object, eps: object, channel_axis: object = 1
    ) -> Self:
        x = checks.float_array("x", arrays.get("x"), lowest_rank=2)
        axis = checks.axis("channel_axis", channel_axis, len(x.shape), first=1)
        op = cls(
            groups=_check_groups(groups, x.shape[axis]),
            eps=checks.finite("eps", eps),
            channel_axis=axis,
        )
        check_lengths(arrays.get("lengths"), x)
        return op

    def group_count(self, channels: int) -> int:
        return self.groups

    def reduction(self, arrays: Specs, collapsed: CollapsedShape) -> Reduction:
        is_plain = set(self.tensor_roles) <= {CHANNELS} and "lengths" not in arrays
        if collapsed.outer == collapsed.inner == 1 and is_plain:
            # Without positions, a group is a short row.
            return Rows(self.eps, centered=True, groups=self.groups)
        return self.moments(collapsed)

    def moments(self, collapsed: CollapsedShape) -> Moments:
        return Moments(groups=self.groups if collapsed.channels != 0 else 0, eps=self.eps)
