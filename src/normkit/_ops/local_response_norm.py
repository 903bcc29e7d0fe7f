"""Local response norm: y = x * (k + scale * sum of x² over a window of channels) ** -beta."""

import functools
import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from normkit._core import layout
from normkit._core.float_range import SMALLEST_SPREAD
from normkit._core.fusion import Fusion
from normkit._core.layout import CollapsedShape, Order
from normkit._core.problem import BackwardPlan, Window
from normkit._core.slots import Specs
from normkit._ops import checks
from normkit._ops.namespace import Namespace, TensorT, absolute
from normkit._ops.operator import Operator
from normkit._ops.rescaling import unit_for

CONVENTIONS = ("torch", "onnx", "alexnet")


class WindowAttributes(NamedTuple):
    size: int
    alpha: float
    beta: float
    k: float


class Reach(NamedTuple):
    """A window takes in this many channels before and after its own."""

    before: int
    after: int


def check_window(size: object, alpha: object, beta: object, k: object) -> WindowAttributes:
    """Checks the arguments that a layer knows when it is built."""
    return WindowAttributes(
        size=checks.integer("size", size, minimum=1),
        alpha=checks.finite("alpha", alpha, minimum=0),
        beta=checks.finite("beta", beta),
        k=checks.finite("k", k, minimum=0),
    )


@dataclass(frozen=True)
class LocalResponseNorm(Operator):
    size: int
    alpha: float
    beta: float
    k: float
    channel_axis: int
    convention: str

    name = "local_response_norm"

    @classmethod
    def check(
        cls,
        arrays: Specs,
        *,
        size: object,
        alpha: object,
        beta: object,
        k: object,
        channel_axis: object = 1,
        convention: object = "torch",
    ) -> Self:
        x = checks.float_array("x", arrays.get("x"), lowest_rank=3)
        window = check_window(size, alpha, beta, k)
        return cls(
            size=window.size,
            alpha=window.alpha,
            beta=window.beta,
            k=window.k,
            channel_axis=checks.axis("channel_axis", channel_axis, len(x.shape), first=1),
            convention=checks.choice("convention", convention, CONVENTIONS),
        )

    @property
    def scale(self) -> float:
        return self.alpha if self.convention == "alexnet" else self.alpha / self.size

    def compute_dtype(self, dtype: str) -> str:
        """Chooses float64 if k or alpha is tiny, since squares that vanish or overflow matter."""
        if min(self.k, self.scale) < SMALLEST_SPREAD:
            return "float64"
        return super().compute_dtype(dtype)

    def reach(self, channels: int) -> Reach:
        """A window of even size leans towards the first channel in PyTorch, and away elsewhere."""
        farthest = max(channels - 1, 0) if channels >= 0 else self.size
        long, short = min(self.size // 2, farthest), min((self.size - 1) // 2, farthest)
        if self.convention == "torch":
            return Reach(before=long, after=short)
        return Reach(before=short, after=long)

    def collapse(self, arrays: Specs, order: Order) -> CollapsedShape:
        return layout.collapse_around(arrays["x"].shape, order, self.channel_axis)

    def reduction(self, arrays: Specs, collapsed: CollapsedShape) -> Window:
        reach = self.reach(collapsed.channels)
        return Window(reach.before, reach.after, k=self.k, scale=self.scale, beta=self.beta)

    def formula(
        self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT], fusion: Fusion
    ) -> dict[str, TensorT]:
        """Computes y = x · base^−beta, where base = k + scale · Σ x² over the window."""
        x = arrays["x"]
        base, unit = self._base(xp, x)
        return {"y": self._damped(xp, x, base, unit)}

    def gradient_formula(
        self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT], backward_plan: BackwardPlan
    ) -> dict[str, TensorT]:
        """Computes dx = direct − 2 · scale · beta · cross, where direct = dy · base^−beta.

        cross = x · Σ (direct · x / base), over the channels whose windows hold this one.
        """
        x, dy = arrays["x"], arrays["dy"]
        base, unit = self._base(xp, x)
        direct = self._damped(xp, dy, base, unit)
        reach = self.reach(x.shape[self.channel_axis])
        mirrored = Reach(before=reach.after, after=reach.before)
        # The last factor of the unit waits for x, which may be as large as that is small.
        terms = self._neighbours(xp, direct * (x * unit) / base, mirrored)
        units = self._neighbours(xp, unit, mirrored)
        cross = _total(term * (x * own) for term, own in zip(terms, units, strict=True))
        return {"x": direct - 2 * self.scale * self.beta * cross}

    def _base(self, xp: Namespace[TensorT], x: TensorT) -> tuple[TensorT, TensorT]:
        """Returns (k + scale · Σ x²) · unit², and the unit, which is 1 unless values are huge."""
        reach = self.reach(x.shape[self.channel_axis])
        magnitudes = absolute(xp.constant(x)) * math.sqrt(self.scale)
        unit = unit_for(xp, xp.at_least(_total(self._neighbours(xp, magnitudes, reach)), 1.0))
        squares = _total((each * unit) ** 2 for each in self._neighbours(xp, x, reach))
        return self.k * unit * unit + xp.number_like(x, self.scale) * squares, unit

    def _damped(
        self, xp: Namespace[TensorT], values: TensorT, base: TensorT, unit: TensorT
    ) -> TensorT:
        """Returns values · (base / unit²)^−beta. Beside a tiny unit, beta must not be rounded."""
        coarse = round(self.beta * 256) / 256
        half, rest = xp.power(unit, coarse), xp.power(unit, 2 * (self.beta - coarse))
        return values * half * xp.power(base, -self.beta) * half * rest

    def _neighbours(self, xp: Namespace[TensorT], values: TensorT, reach: Reach) -> list[TensorT]:
        """Returns the values, shifted to each place of the window."""
        axis = self.channel_axis
        margin = reach.before + reach.after
        padded = xp.pad(values, axis, reach.before, reach.after)
        return [xp.trim(padded, axis, front, margin - front) for front in range(margin + 1)]


def _total(terms: Iterable[TensorT]) -> TensorT:
    return functools.reduce(operator.add, terms)
