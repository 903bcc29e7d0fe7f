"""Weight norm: w = g * v / norm(v), with the norm over every axis but one."""

import numbers
from dataclasses import dataclass
from typing import Any

from normkit._ops import checks, layout
from normkit._ops.checks import ArraySpec
from normkit._ops.layout import Fold, Order, Shape
from normkit._ops.operator import Array, Namespace, Operator


@dataclass(frozen=True)
class WeightNorm(Operator):
    axis: int | None

    name = "weight_norm"
    family = "slices"
    arrays = ("v", "gain")
    # To the kernels this is a renorm that scales every slice to its gain.
    p = 2.0
    norm = "2"
    max_norm = 0.0
    eps = 0.0

    @classmethod
    def check(cls, v: ArraySpec | None, g: ArraySpec | None, axis: Any) -> "WeightNorm":
        v = checks.float_array("v", v)
        op = cls(None if axis is None else checks.axis("axis", axis, len(v.shape)))
        flat = () if op.axis is None else (v.shape[op.axis],)
        checks.parameter("g", checks.float_array("g", g), v, op.gain_shape(v.shape), flat)
        return op

    def gain_shape(self, shape: Shape) -> Shape:
        """The shape of g that broadcasts against v."""
        return tuple(size if a == self.axis else 1 for a, size in enumerate(shape))

    def fold(self, shape: Shape, order: Order) -> Fold:
        return layout.fold_around(shape, order, self.axis)

    def statistics_size(self, fold: Fold) -> int:
        return fold.channels

    def squared_norm(self, xp: Namespace, v: Array) -> Array:
        return self._slice_sums(xp, v * v)

    def formula(self, xp: Namespace, x: Array, *parameters: Array) -> Array:
        return x * (parameters[0].reshape(self.gain_shape(x.shape)) * self._inverse_norm(xp, x))

    def gradient_formula(
        self, xp: Namespace, dy: Array, x: Array, *parameters: Array
    ) -> list[Array]:
        inverse = self._inverse_norm(xp, x)
        dg = self._slice_sums(xp, dy * x) * inverse
        gain = parameters[0].reshape(self.gain_shape(x.shape))
        return [(dy - x * (dg * inverse)) * (gain * inverse), dg]

    def _slice_sums(self, xp: Namespace, values: Array) -> Array:
        return xp.sum(values, [a for a in range(values.ndim) if a != self.axis])

    def _inverse_norm(self, xp: Namespace, v: Array) -> Array:
        """Zero for a slice of zeros."""
        squares = self.squared_norm(xp, v)
        return xp.where(squares != 0, xp.rsqrt(xp.where(squares != 0, squares, 1.0)), 0.0)


def axis_for_dim(dim: Any) -> Any:
    """To PyTorch and to Paddle's dynamic mode, -1 is the whole tensor and not the last axis."""
    return None if isinstance(dim, numbers.Integral) and dim == -1 else dim
