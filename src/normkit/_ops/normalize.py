"""Lp normalization: y = x / max(‖x‖ₚ, eps) over some axes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from normkit._core.layout import CollapsedShape
from normkit._core.problem import Rows
from normkit._core.slots import Specs
from normkit._ops import checks, norms
from normkit._ops.chained import Standardized
from normkit._ops.checks import ArgumentError
from normkit._ops.namespace import Namespace, TensorT
from normkit._ops.rescaling import unit_for
from normkit._ops.rows import OverChannels


def _check_axes(axis: object, rank: int) -> tuple[int, ...]:
    """Returns the reduced axes, rising. None and an empty sequence mean all of them."""
    if axis is None:
        return tuple(range(rank))
    given = axis if isinstance(axis, tuple | list) else [axis]
    axis_count = max(rank, 1)  # A scalar accepts 0 and -1.
    named = [checks.axis("axis", each, axis_count) for each in given]
    # A compiler cannot trace `sorted(set(named))` on symbolic integers.
    axes = [a for a in range(axis_count) if any(a == each for each in named)]
    if len(axes) < len(named):
        raise ArgumentError("axis", f"is {axis}", "each axis once")
    return tuple(axes) if axes and rank else tuple(range(rank))


@dataclass(frozen=True)
class Normalize(OverChannels):
    p: float
    axis: tuple[int, ...]
    eps: float

    name = "normalize"
    mixes_precisions = True

    @classmethod
    def check_norm(cls, arrays: Specs, *, p: object, axis: object, eps: object) -> Self:
        rank = len(checks.float_array("x", arrays.get("x")).shape)
        order = 2.0 if isinstance(p, str) and p == "fro" else checks.real("p", p)
        if order != order:
            raise ArgumentError("p", f"is {order}", "a number or an infinity")
        return cls(p=order, axis=_check_axes(axis, rank), eps=checks.finite("eps", eps))

    def channel_axes(self, rank: int) -> list[int]:
        return list(self.axis)

    @property
    def has_kernels(self) -> bool:
        return self.p == 2

    def compute_dtype(self, dtype: str) -> str:
        return norms.compute_dtype(self.p, dtype)

    def reduction(self, arrays: Specs, collapsed: CollapsedShape) -> Rows:
        return Rows(self.eps, centered=False, clamped=True)

    def standardize(
        self, xp: Namespace[TensorT], h: TensorT, arrays: Mapping[str, TensorT]
    ) -> Standardized[TensorT]:
        """Computes x_hat = h / divisor, where divisor = max(norm, eps).

        dh = (g − Σ (g · x_hat) · direction) / divisor, where direction is the norm's gradient.
        Where eps is the divisor, dh = g / divisor.
        """
        axes = list(self.axis)
        rough = norms.norm(xp, xp.constant(h), self.p, axes)
        # The gradient of a norm of zero is zero, where its formula's is NaN.
        uses_norm = ~(rough < self.eps) & (rough != 0)
        # The "norm" for p = 0 is a count, and a negative p makes the smallest values matter.
        unit = unit_for(xp, xp.where(uses_norm, rough, 1.0)) if self.p > 0 else 1.0
        h = h * unit
        safe = xp.where(uses_norm, h, 1.0)
        norm = norms.norm(xp, safe, self.p, axes)
        divisor = xp.where(uses_norm, norm, max(self.eps, 0.0))
        x_hat = h / divisor

        def pullback(g: TensorT) -> TensorT:
            sum_g_x_hat = xp.where(uses_norm & (norm < math.inf), xp.sum(g * x_hat, axes), 0.0)
            direction = norms.direction(xp, safe, norm, self.p, axes)
            return (g - sum_g_x_hat * direction) / divisor * unit

        return Standardized(x_hat, pullback)
