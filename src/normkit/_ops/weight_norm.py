"""Weight norm: w = g * v / norm(v), with the norm over every axis but one."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from normkit._core import layout
from normkit._core.fusion import Fusion
from normkit._core.layout import CollapsedShape, Order, Shape
from normkit._core.problem import BackwardPlan, Slices
from normkit._core.slots import CHANNELS, Slot, Specs
from normkit._ops import checks
from normkit._ops.namespace import Namespace, TensorT
from normkit._ops.operator import INPUT, Operator
from normkit._ops.rescaling import rescaled

DimT = TypeVar("DimT")


@dataclass(frozen=True)
class WeightNorm(Operator):
    axis: int | None

    name = "weight_norm"
    slots = INPUT | {"gain": Slot(CHANNELS)}
    argument_names = {"x": "v", "gain": "g"}  # noqa: RUF012

    @classmethod
    def check(cls, arrays: Specs, *, axis: object) -> Self:
        v = checks.float_array("x", arrays.get("x"))
        op = cls(None if axis is None else checks.axis("axis", axis, len(v.shape)))
        flat = () if op.axis is None else (v.shape[op.axis],)
        gain = checks.float_array("gain", arrays.get("gain"))
        checks.parameter("gain", gain, v, op.gain_shape(v.shape), flat)
        return op

    def gain_shape(self, shape: Sequence[int]) -> Shape:
        """Returns the shape of g that broadcasts against v."""
        return tuple(size if a == self.axis else 1 for a, size in enumerate(shape))

    def collapse(self, arrays: Specs, order: Order) -> CollapsedShape:
        return layout.collapse_around(arrays["x"].shape, order, self.axis)

    def reduction(self, arrays: Specs, collapsed: CollapsedShape) -> Slices:
        return Slices(p=2.0)

    def norm(self, xp: Namespace[TensorT], v: TensorT) -> TensorT:
        """Returns sqrt(Σ v²) for each slice, which is the gain with which the weight equals v."""
        axes = self._other_axes(v)
        scaled = rescaled(xp, v, axes, eps=0.0, centered=False)
        return xp.sum(scaled.values * scaled.values, axes) ** 0.5 / scaled.unit

    def formula(
        self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT], fusion: Fusion
    ) -> dict[str, TensorT]:
        """Computes y = x · gain · rnorm, where rnorm = 1 / sqrt(Σ x²) for each slice."""
        x = rescaled(xp, arrays["x"], self._other_axes(arrays["x"]), eps=0.0, centered=False).values
        gain = arrays["gain"].reshape(self.gain_shape(x.shape))
        return {"y": x * self._rnorm(xp, x) * gain}  # gain · rnorm alone may be out of range.

    def gradient_formula(
        self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT], backward_plan: BackwardPlan
    ) -> dict[str, TensorT]:
        """Computes dgain = Σ (dy · x) · rnorm, and dx = (dy − x · dgain · rnorm) · gain · rnorm."""
        dy = arrays["dy"]
        axes = self._other_axes(arrays["x"])
        scaled = rescaled(xp, arrays["x"], axes, eps=0.0, centered=False)
        x = scaled.values
        rnorm = self._rnorm(xp, x)
        dgain = xp.sum(dy * x, axes) * rnorm
        gain = arrays["gain"].reshape(self.gain_shape(x.shape))
        return {"x": (dy - x * (dgain * rnorm)) * rnorm * gain * scaled.unit, "gain": dgain}

    def _other_axes(self, v: TensorT) -> list[int]:
        return [a for a in range(v.ndim) if a != self.axis]

    def _rnorm(self, xp: Namespace[TensorT], v: TensorT) -> TensorT:
        """Returns the reciprocal of each slice's norm, and zero for a slice of zeros."""
        squares = xp.sum(v * v, self._other_axes(v))
        return xp.where(squares != 0, xp.rsqrt(xp.where(squares != 0, squares, 1.0)), 0.0)


def axis_for_dim(dim: DimT) -> DimT | None:
    """To PyTorch and to Paddle's dynamic mode, -1 is the whole tensor and not the last axis."""
    is_integer = type(dim) is int or isinstance(dim, numbers.Integral)  # The first is quicker.
    return None if is_integer and dim == -1 else dim
