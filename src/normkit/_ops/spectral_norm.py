"""Spectral norm: y = W / sigma, where sigma = u · W v estimates the largest singular value."""

import math
from dataclasses import dataclass
from typing import Any

from normkit._ops import checks, layout
from normkit._ops.checks import ArraySpec
from normkit._ops.layout import Fold, Order, Shape
from normkit._ops.operator import Array, Namespace, Operator


def check_iteration(n_power_iterations: Any, eps: Any, fewest: int) -> None:
    checks.integer("n_power_iterations", n_power_iterations, minimum=fewest)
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
    family = "spectral"
    arrays = ("weight", "u", "v")
    constants = ("u", "v")

    @classmethod
    def check(
        cls, weight: ArraySpec | None, u: ArraySpec | None, v: ArraySpec | None, axis: Any
    ) -> "SpectralNorm":
        weight = checks.float_array("weight", weight, lowest_rank=1)
        shape, axis = weight.shape, checks.axis("axis", axis, len(weight.shape))
        columns = math.prod(shape[:axis] + shape[axis + 1 :])
        for name, vector, size in ("u", u, shape[axis]), ("v", v, columns):
            checks.parameter(name, checks.float_array(name, vector), weight, (size,))
        return cls(axis)

    def fold(self, shape: Shape, order: Order) -> Fold | None:
        columns = [axis for axis in order if axis != self.axis and shape[axis] != 1]
        is_in_order = columns == sorted(columns)  # as v is
        return layout.fold_around(shape, order, self.axis) if is_in_order else None

    def statistics_size(self, fold: Fold) -> int:
        return 1

    def formula(self, xp: Namespace, x: Array, *parameters: Array) -> Array:
        return x / self._sigma(xp, x, *parameters)[0]

    def gradient_formula(
        self, xp: Namespace, dy: Array, x: Array, *parameters: Array
    ) -> list[Array]:
        sigma, slope = self._sigma(xp, x, *parameters)
        return [(dy - (dy * x).sum() / sigma * slope) / sigma, None, None]

    def _sigma(self, xp: Namespace, x: Array, u: Array, v: Array) -> tuple[Array, Array]:
        """Sigma and its gradient. Where it is zero, the weight passes through."""
        rows = [size if a == self.axis else 1 for a, size in enumerate(x.shape)]
        columns = [1 if a == self.axis else size for a, size in enumerate(x.shape)]
        outer = xp.constant(u).reshape(rows) * xp.constant(v).reshape(columns)
        sigma = (x * outer).sum()
        return xp.where(sigma != 0, sigma, 1.0), xp.where(sigma != 0, outer, 0.0)
