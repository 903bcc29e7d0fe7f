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

    def reach(self, channels: int) -> tuple[int, int]:
        """How many channels a window takes in before and after its own."""
        farthest = max(channels - 1, 0)
        long, short = min(self.size // 2, farthest), min((self.size - 1) // 2, farthest)
        return (long, short) if self.convention == "torch" else (short, long)

    def fold(self, shape: Shape, order: Order) -> Fold:
        return layout.fold_around(shape, order, self.channel_axis)

    def statistics_size(self, fold: Fold) -> int:
        return 0

    def formula(self, xp: Namespace, x: Array, *parameters: Array) -> Array:
        axis = self.channel_axis
        channels = x.shape[axis]
        before, after = self.reach(channels)
        padded = xp.pad(x * x, axis, before, after)
        total = xp.narrow(padded, axis, 0, channels)
        for start in range(1, before + after + 1):
            total = total + xp.narrow(padded, axis, start, channels)
        return x * (self.k + self.scale * total) ** -self.beta
