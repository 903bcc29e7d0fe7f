"""Group norm: statistics for each sample, over a group of channels and all positions."""

from dataclasses import dataclass
from typing import Any, Self

from normkit._core.activations import Choice
from normkit._core.layout import Fold
from normkit._core.problem import Moments, Reduction, Rows
from normkit._core.slots import CELLS, ELEMENTS, Slot, Specs
from normkit._ops import checks
from normkit._ops.chained import AFFINE, MODULATION
from normkit._ops.checks import Refusal
from normkit._ops.moments import LENGTHS, OverPositions, check_lengths
from normkit._ops.operator import INPUT

SLOTS = INPUT | AFFINE | MODULATION | {"offset": Slot(CELLS), "shortcut": Slot(ELEMENTS)} | LENGTHS


def _check_groups(num_groups: Any, channels: int) -> int:
    groups = checks.integer("num_groups", num_groups, minimum=1)
    if channels >= 0 and channels % groups != 0:
        raise Refusal("num_groups", f"is {groups}", f"a divisor of the {channels} channels")
    return groups


def check_layer(num_groups: Any, num_channels: Any, eps: Any, activation: Any) -> None:
    """What a layer can check when it is built."""
    _check_groups(num_groups, checks.integer("num_channels", num_channels, minimum=0))
    checks.finite("eps", eps)
    checks.activation(activation)


@dataclass(frozen=True)
class GroupNorm(OverPositions):
    groups: int
    eps: float
    channel_axis: int
    activation: Choice

    name = "group_norm"
    slots = SLOTS

    @classmethod
    def check(
        cls, arrays: Specs, groups: Any, eps: Any, channel_axis: Any, activation: Any
    ) -> Self:
        x = checks.float_array("x", arrays.get("x"), lowest_rank=2)
        axis = checks.axis("channel_axis", channel_axis, len(x.shape), first=1)
        groups = _check_groups(groups, x.shape[axis])
        op = cls(groups, checks.finite("eps", eps), axis, checks.activation(activation))
        op.check_arrays(arrays)
        check_lengths(arrays.get("lengths"), x)
        return op

    def group_count(self, channels: int) -> int:
        return self.groups

    def reduction(self, arrays: Specs, fold: Fold) -> Reduction:
        if fold.outer == fold.inner == 1 and set(arrays) <= set(INPUT | AFFINE):
            return Rows(self.eps, True, self.groups)  # Without positions, a group is a short row.
        return self.moments(fold)

    def moments(self, fold: Fold) -> Moments:
        return Moments(self.groups if fold.channels != 0 else 0, self.eps)
