"""Spectral norm: y = W / sigma, where sigma = u · W v estimates the largest singular value."""

import math
from dataclasses import dataclass
from typing import Any, Self

from normkit._core import layout
from normkit._core.chain import Chain
from normkit._core.layout import Fold, Order
from normkit._core.problem import Bilinear, Tape
from normkit._core.slots import CHANNELS, POSITIONS, Array, Arrays, Namespace, Slot, Specs
from normkit._ops import checks
from normkit._ops.operator import INPUT, Operator

# Power iteration converges within hundreds of steps, so more than this is a mistake.
MOST_ITERATIONS = 100_000


def check_iteration(n_power_iterations: Any, eps: Any, fewest: int) -> None:
    if checks.integer("n_power_iterations", n_power_iterations, minimum=fewest) > MOST_ITERATIONS:
        expected = f"at most {MOST_ITERATIONS:,}"
        raise checks.Refusal("n_power_iterations", f"is {n_power_iterations}", expected)
    checks.finite("eps", eps, minimum=0)


def iterate(
    xp: Namespace, matrix: Array, u: Array, v: Array, count: int, eps: float
) -> tuple[Array, Array]:
    """Power iteration, u first. Pass the transpose and swap the vectors for v first."""

    def step(product: Array, previous: Array) -> Array:
        # A vector of zeros would stay so, and a weight that starts at zero would never recover.
        norm = xp.vector_norm(product)
        return xp.where(norm > eps, product / xp.where(norm > eps, norm, 1.0), previous)

    for _ in range(count):
        u = step(xp.mv(matrix, v), u)
        v = step(xp.mv(matrix.T, u), v)
    return u, v


@dataclass(frozen=True)
class SpectralNorm(Operator):
    """The scaling, for given vectors. `axis` is the matrix's rows, and the rest its columns."""

    axis: int

    name = "spectral_norm"
    slots = INPUT | {"u": Slot(CHANNELS, trained=False), "v": Slot(POSITIONS, trained=False)}
    argument_names = {"x": "weight"}  # noqa: RUF012

    @classmethod
    def check(cls, arrays: Specs, axis: Any) -> Self:
        weight = checks.float_array("x", arrays.get("x"), lowest_rank=1)
        shape, axis = weight.shape, checks.axis("axis", axis, len(weight.shape))
        columns = math.prod(shape[:axis] + shape[axis + 1 :])
        for name, size in ("u", shape[axis]), ("v", columns):
            checks.parameter(name, checks.float_array(name, arrays.get(name)), weight, (size,))
        return cls(axis)

    def fold(self, arrays: Specs, order: Order) -> Fold | None:
        shape = arrays["x"].shape
        columns = [axis for axis in order if axis != self.axis and shape[axis] != 1]
        is_in_order = columns == sorted(columns)  # as v is
        return layout.fold_around(shape, order, self.axis) if is_in_order else None

    def reduction(self, arrays: Specs, fold: Fold) -> Bilinear:
        return Bilinear()

    def formula(self, xp: Namespace, arrays: Arrays, chain: Chain) -> dict[str, Array]:
        return {"y": arrays["x"] / self._sigma(xp, arrays)[0]}

    def gradient_formula(self, xp: Namespace, arrays: Arrays, tape: Tape) -> dict[str, Array]:
        x, dy, (sigma, slope) = arrays["x"], arrays["dy"], self._sigma(xp, arrays)
        return {"x": (dy - (dy * x).sum() / sigma * slope) / sigma}

    def _sigma(self, xp: Namespace, arrays: Arrays) -> tuple[Array, Array]:
        """Sigma and its gradient. Where it is zero, the weight passes through."""
        x, u, v = arrays["x"], arrays["u"], arrays["v"]
        rows = [size if a == self.axis else 1 for a, size in enumerate(x.shape)]
        columns = [1 if a == self.axis else size for a, size in enumerate(x.shape)]
        outer = xp.constant(u).reshape(rows) * xp.constant(v).reshape(columns)
        sigma = (x * outer).sum()
        return xp.where(sigma != 0, sigma, 1.0), xp.where(sigma != 0, outer, 0.0)
