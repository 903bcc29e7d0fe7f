"""Local response norm: y = x * (k + scale * sum of x² over a window of channels) ** -beta."""

from dataclasses import dataclass
from typing import Any, Self

from normkit._core import layout
from normkit._core.chain import Chain
from normkit._core.layout import Fold, Order
from normkit._core.problem import Tape, Window
from normkit._core.slots import Array, Arrays, Namespace, Specs
from normkit._ops import checks
from normkit._ops.operator import Operator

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

    @classmethod
    def check(
        cls,
        arrays: Specs,
        size: Any,
        alpha: Any,
        beta: Any,
        k: Any,
        channel_axis: Any,
        convention: Any,
    ) -> Self:
        x = checks.float_array("x", arrays.get("x"), lowest_rank=3)
        return cls(
            *check_window(size, alpha, beta, k),
            checks.axis("channel_axis", channel_axis, len(x.shape), first=1),
            checks.choice("convention", convention, CONVENTIONS),
        )

    @property
    def scale(self) -> float:
        return self.alpha if self.convention == "alexnet" else self.alpha / self.size

    def reach(self, channels: int) -> tuple[int, int]:
        """How many channels a window takes in before and after its own."""
        farthest = max(channels - 1, 0) if channels >= 0 else self.size
        long, short = min(self.size // 2, farthest), min((self.size - 1) // 2, farthest)
        return (long, short) if self.convention == "torch" else (short, long)

    def fold(self, arrays: Specs, order: Order) -> Fold:
        return layout.fold_around(arrays["x"].shape, order, self.channel_axis)

    def reduction(self, arrays: Specs, fold: Fold) -> Window:
        return Window(*self.reach(fold.channels), self.k, self.scale, self.beta)

    def formula(self, xp: Namespace, arrays: Arrays, chain: Chain) -> dict[str, Array]:
        return {"y": arrays["x"] * xp.power(self._base(xp, arrays["x"]), -self.beta)}

    def gradient_formula(self, xp: Namespace, arrays: Arrays, tape: Tape) -> dict[str, Array]:
        x, dy = arrays["x"], arrays["dy"]
        base = self._base(xp, x)
        direct = dy * xp.power(base, -self.beta)
        before, after = self.reach(x.shape[self.channel_axis])
        cross = self._window_sums(xp, direct * x / base, after, before)
        return {"x": direct - 2 * self.scale * self.beta * x * cross}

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
