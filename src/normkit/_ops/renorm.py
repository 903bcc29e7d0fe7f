"""Renorm: scale each slice whose p-norm exceeds max_norm by max_norm / (norm + eps)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, Self

from normkit._core import layout
from normkit._core.fusion import Fusion
from normkit._core.layout import CollapsedShape, Order
from normkit._core.problem import BackwardPlan, Slices
from normkit._core.slots import Specs
from normkit._ops import checks, norms
from normkit._ops.checks import ArgumentError
from normkit._ops.namespace import Namespace, TensorT
from normkit._ops.operator import Operator
from normkit._ops.rescaling import rescaled


class _Measured(NamedTuple, Generic[TensorT]):
    is_clipped: TensorT  # This marks the slices whose norm exceeds max_norm.
    values: TensorT  # These are x * unit there, and ones elsewhere to keep NaN out.
    norm: TensorT  # This is the norm of those values.
    unit: TensorT | float


@dataclass(frozen=True)
class Renorm(Operator):
    p: float
    axis: int
    max_norm: float
    eps: float

    name = "renorm"
    offers_inplace = True

    @classmethod
    def check(
        cls, arrays: Specs, *, p: object, axis: object, max_norm: object, eps: float = 0.0
    ) -> Self:
        x = checks.float_array("x", arrays.get("x"), lowest_rank=1)
        order = checks.real("p", p)
        if not order > 0:
            raise ArgumentError("p", f"is {p}", "a positive number or infinity")
        limit = checks.real("max_norm", max_norm)
        if not limit >= 0:
            raise ArgumentError("max_norm", f"is {max_norm}", "a number of at least 0")
        return cls(p=order, axis=checks.axis("axis", axis, len(x.shape)), max_norm=limit, eps=eps)

    def compute_dtype(self, dtype: str) -> str:
        return norms.compute_dtype(self.p, dtype)

    def collapse(self, arrays: Specs, order: Order) -> CollapsedShape:
        return layout.collapse_around(arrays["x"].shape, order, self.axis)

    def reduction(self, arrays: Specs, collapsed: CollapsedShape) -> Slices:
        return Slices(self.p, self.max_norm, self.eps)

    def formula(
        self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT], fusion: Fusion
    ) -> dict[str, TensorT]:
        """Computes y = x · max_norm / (norm + eps) in a clipped slice, and y = x in the others."""
        x = arrays["x"]
        if self.max_norm == math.inf:
            return {"y": x * 1}
        slices = self._measure(xp, x)
        # The ratio of max_norm and the norm may be out of range, though the result is not.
        scaled = slices.values / (slices.norm + self.eps * slices.unit) * self.max_norm
        return {"y": xp.where(slices.is_clipped, scaled, x)}

    def gradient_formula(
        self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT], backward_plan: BackwardPlan
    ) -> dict[str, TensorT]:
        """Computes dx = (dy − coefficient · direction) · max_norm / divisor in a clipped slice.

        There divisor = norm + eps, coefficient = Σ (dy · x) / divisor, and direction is the norm's
        gradient. In the other slices dx = dy.
        """
        x, dy = arrays["x"], arrays["dy"]
        if self.max_norm == math.inf:
            return {"x": dy}
        axes = self._other_axes(x)
        slices = self._measure(xp, x)
        divisor = slices.norm + self.eps * slices.unit
        coefficient = xp.sum(dy * slices.values, axes) / divisor
        direction = norms.direction(xp, slices.values, slices.norm, self.p, axes)
        # The ratio may be out of range, so its root is applied twice.
        root = (slices.unit / divisor) ** 0.5 * math.sqrt(self.max_norm)
        dx = (dy - coefficient * direction) * root * root
        return {"x": xp.where(slices.is_clipped, dx, dy)}

    def _other_axes(self, x: TensorT) -> list[int]:
        return [a for a in range(x.ndim) if a != self.axis]

    def _measure(self, xp: Namespace[TensorT], x: TensorT) -> _Measured[TensorT]:
        axes = self._other_axes(x)
        is_clipped = norms.norm(xp, xp.constant(x), self.p, axes) > self.max_norm
        scaled = rescaled(xp, xp.where(is_clipped, x, 1.0), axes, self.eps**2, centered=False)
        norm = norms.norm(xp, scaled.values, self.p, axes)
        return _Measured(is_clipped, scaled.values, norm, scaled.unit)
