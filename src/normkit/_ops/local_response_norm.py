"""Local response norm: y = x * (k + scale * sum of x² over a window of channels) ** -beta."""

from dataclasses import dataclass
from typing import Any

from normkit._ops import checks, layout
from normkit._ops.checks import ArraySpec
from normkit._ops.layout import Fold, Order, Shape
from normkit._ops.operator import Array, Namespace, Operator

CONVENTIONS = ("torch", "onnx", "alexnet")


def check_window(size: Any, alpha: Any, beta: Any, k: Any) -> tuple[int, float, float, float]:
    return (
        checks.integer("size", size, minimum=1),
        checks.finite("alpha", alpha, minimum=0),
        checks.finite("beta", beta),
        checks.finite("k", k, minimum=0),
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
    family = "window"
    arrays = ("x",)

    @classmethod
    def check(
        cls,
        x: ArraySpec | None,
        size: Any,
        alpha: Any,
        beta: Any,
        k: Any,
        channel_axis: Any,
        convention: Any,
    ) -> "LocalResponseNorm":
        x = checks.float_array("x", x, lowest_rank=3)
        return cls(
            *check_window(size, alpha, beta, k),
            checks.axis("channel_axis", channel_axis, len(x.shape), first=1),
            checks.choice("convention", convention, CONVENTIONS),
        )

    @property
    def scale(self) -> float:
        return self.alpha if self.convention == "alexnet" else self.alpha / self.size

    @property
    def power(self) -> str:
        """The class of beta, which selects a kernel."""
        return {0.5: "half", 0.75: "three_quarters", 1: "one"}.get(self.beta, "general")

    def reach(self, channels: int) -> tuple[int, int]:
        """How many channels a window takes in before and after its own."""
        farthest = max(channels - 1, 0) if channels >= 0 else self.size
        long, short = min(self.size // 2, farthest), min((self.size - 1) // 2, farthest)
        return (long, short) if self.convention == "torch" else (short, long)

    def fold(self, shape: Shape, order: Order) -> Fold:
        return layout.fold_around(shape, order, self.channel_axis)

    def statistics_size(self, fold: Fold) -> int:
        return 0

    def formula(self, xp: Namespace, x: Array, *parameters: Array) -> Array:
        return x * xp.power(self._base(xp, x), -self.beta)

    def gradient_formula(
        self, xp: Namespace, dy: Array, x: Array, *parameters: Array
    ) -> list[Array]:
        base = self._base(xp, x)
        direct = dy * xp.power(base, -self.beta)
        before, after = self.reach(x.shape[self.channel_axis])
        cross = self._window_sums(xp, direct * x / base, after, before)
        return [direct - 2 * self.scale * self.beta * x * cross]

    def _base(self, xp: Namespace, x: Array) -> Array:
        reach = self.reach(x.shape[self.channel_axis])
        return self.k + self.scale * self._window_sums(xp, x * x, *reach)

    def _window_sums(self, xp: Namespace, values: Array, before: int, after: int) -> Array:
        axis, margin = self.channel_axis, before + after
        padded = xp.pad(values, axis, before, after)
        total = xp.trim(padded, axis, 0, margin)
        for front in range(1, margin + 1):
            total = total + xp.trim(padded, axis, front, margin - front)
        return total
