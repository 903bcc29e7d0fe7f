"""Weight norm: w = g * v / norm(v), with the norm over every axis but one."""

import numbers
from dataclasses import dataclass
from typing import Any, Self

from normkit._core import layout
from normkit._core.chain import Chain
from normkit._core.layout import Fold, Order, Shape
from normkit._core.problem import Slices, Tape
from normkit._core.slots import CHANNELS, Array, Arrays, Namespace, Slot, Specs
from normkit._ops import checks
from normkit._ops.operator import INPUT, Operator


@dataclass(frozen=True)
class WeightNorm(Operator):
    axis: int | None

    name = "weight_norm"
    slots = INPUT | {"gain": Slot(CHANNELS)}
    argument_names = {"x": "v", "gain": "g"}  # noqa: RUF012

    @classmethod
    def check(cls, arrays: Specs, axis: Any) -> Self:
        v, g = checks.float_array("x", arrays.get("x")), arrays.get("gain")
        op = cls(None if axis is None else checks.axis("axis", axis, len(v.shape)))
        flat = () if op.axis is None else (v.shape[op.axis],)
        checks.parameter("gain", checks.float_array("gain", g), v, op.gain_shape(v.shape), flat)
        return op

    def gain_shape(self, shape: Shape) -> Shape:
        """The shape of g that broadcasts against v."""
        return tuple(size if a == self.axis else 1 for a, size in enumerate(shape))

    def fold(self, arrays: Specs, order: Order) -> Fold:
        return layout.fold_around(arrays["x"].shape, order, self.axis)

    def reduction(self, arrays: Specs, fold: Fold) -> Slices:
        return Slices(2.0)

    def squared_norm(self, xp: Namespace, v: Array) -> Array:
        return self._slice_sums(xp, v * v)

    def formula(self, xp: Namespace, arrays: Arrays, chain: Chain) -> dict[str, Array]:
        x = arrays["x"]
        gain = arrays["gain"].reshape(self.gain_shape(x.shape))
        return {"y": x * (gain * self._inverse_norm(xp, x))}

    def gradient_formula(self, xp: Namespace, arrays: Arrays, tape: Tape) -> dict[str, Array]:
        x, dy = arrays["x"], arrays["dy"]
        inverse = self._inverse_norm(xp, x)
        dg = self._slice_sums(xp, dy * x) * inverse
        gain = arrays["gain"].reshape(self.gain_shape(x.shape))
        return {"x": (dy - x * (dg * inverse)) * (gain * inverse), "gain": dg}

    def _slice_sums(self, xp: Namespace, values: Array) -> Array:
        return xp.sum(values, [a for a in range(values.ndim) if a != self.axis])

    def _inverse_norm(self, xp: Namespace, v: Array) -> Array:
        """Zero for a slice of zeros."""
        squares = self.squared_norm(xp, v)
        return xp.where(squares != 0, xp.rsqrt(xp.where(squares != 0, squares, 1.0)), 0.0)


def axis_for_dim(dim: Any) -> Any:
    """To PyTorch and to Paddle's dynamic mode, -1 is the whole tensor and not the last axis."""
    return None if isinstance(dim, numbers.Integral) and dim == -1 else dim
