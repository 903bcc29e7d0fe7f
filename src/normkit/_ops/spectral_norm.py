"""Spectral norm is y = W / sigma, where sigma = u · W v estimates the largest singular value."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from normkit._core import layout
from normkit._core.fusion import Fusion
from normkit._core.layout import CollapsedShape, Order
from normkit._core.problem import BackwardPlan, Bilinear
from normkit._core.slots import CHANNELS, POSITIONS, Slot, Specs
from normkit._ops import checks
from normkit._ops.namespace import BasicNamespace, Namespace, TensorT, absolute
from normkit._ops.operator import INPUT, Operator
from normkit._ops.rescaling import unit_for

# Power iteration converges within hundreds of steps, so more than this is a mistake.
MOST_ITERATIONS = 100_000
# A vector is scaled by this, to leave room for the sum of a row near the largest float32.
_ROOM = 2.0**-12
# An eps under this admits weights whose scaled products would be subnormal. Those are scaled up.
_ORDINARY_EPS = 2.0**-80


def check_iteration(n_power_iterations: object, eps: object, fewest: int) -> None:
    if checks.integer("n_power_iterations", n_power_iterations, minimum=fewest) > MOST_ITERATIONS:
        expected = f"at most {MOST_ITERATIONS:,}"
        raise checks.ArgumentError("n_power_iterations", f"is {n_power_iterations}", expected)
    checks.finite("eps", eps, minimum=0)


def iterate(
    xp: BasicNamespace[TensorT], matrix: TensorT, u: TensorT, v: TensorT, count: int, eps: float
) -> tuple[TensorT, TensorT]:
    """Repeats u = normalize(matrix v) and then v = normalize(matrixᵀ u), `count` times.

    For v first, pass the transpose and swap the vectors.
    """
    if min(matrix.shape) == 0:
        return u, v
    room: TensorT | float = _ROOM
    if xp.dtype_name(matrix) == "float16":  # A float16 product is summed in float32.
        room = 1.0
    elif eps < _ORDINARY_EPS:
        largest = absolute(matrix).max()
        room = xp.where(largest < _ORDINARY_EPS, 1 / _ROOM, xp.number_like(largest, _ROOM))

    def step(matrix: TensorT, vector: TensorT, previous: TensorT) -> TensorT:
        product = xp.mv(matrix, vector * room)
        peak = absolute(product).max()
        # The squares of these values stay in range.
        relative = product / xp.where(peak > 0, peak, 1.0)
        norm = xp.vector_norm(relative)
        # A vector of zeros would stay so, and a weight that starts at zero would never recover.
        is_usable = norm * peak > eps * room
        return xp.where(is_usable, relative / xp.where(is_usable, norm, 1.0), previous)

    for _ in range(count):
        u = step(matrix, v, u)
        v = step(matrix.T, u, v)
    return u, v


@dataclass(frozen=True)
class SpectralNorm(Operator):
    """Scales a weight, given the vectors. `axis` is the matrix's rows, and the rest its columns."""

    axis: int

    name = "spectral_norm"
    slots = INPUT | {"u": Slot(CHANNELS, trained=False), "v": Slot(POSITIONS, trained=False)}
    argument_names = {"x": "weight"}  # noqa: RUF012

    @classmethod
    def check(cls, arrays: Specs, *, axis: object) -> Self:
        weight = checks.float_array("x", arrays.get("x"), lowest_rank=1)
        shape = weight.shape
        axis = checks.axis("axis", axis, len(shape))
        columns = math.prod(shape[:axis] + shape[axis + 1 :])
        for name, size in ("u", shape[axis]), ("v", columns):
            checks.parameter(name, checks.float_array(name, arrays.get(name)), weight, (size,))
        return cls(axis)

    def collapse(self, arrays: Specs, order: Order) -> CollapsedShape | None:
        shape = arrays["x"].shape
        columns = [axis for axis in order if axis != self.axis and shape[axis] != 1]
        is_in_order = columns == sorted(columns)  # v has the columns in the order of the axes.
        return layout.collapse_around(shape, order, self.axis) if is_in_order else None

    def reduction(self, arrays: Specs, collapsed: CollapsedShape) -> Bilinear:
        return Bilinear()

    def formula(
        self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT], fusion: Fusion
    ) -> dict[str, TensorT]:
        """Computes y = x / sigma, where sigma = Σ (x · outer) and outer = u vᵀ."""
        x, unit = self._rescaled(xp, arrays["x"])
        sigma, _ = self._sigma(xp, x, unit, arrays)
        return {"y": x / sigma}

    def gradient_formula(
        self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT], backward_plan: BackwardPlan
    ) -> dict[str, TensorT]:
        """Computes dx = (dy − Σ (dy · x) / sigma · outer) / sigma. The vectors are constants."""
        dy = arrays["dy"]
        x, unit = self._rescaled(xp, arrays["x"])
        sigma, outer = self._sigma(xp, x, unit, arrays)
        return {"x": (dy - (dy * x).sum() / sigma * outer) * (unit / sigma)}

    def _rescaled(self, xp: Namespace[TensorT], x: TensorT) -> tuple[TensorT, TensorT]:
        """Returns x · unit, whose products stay in range, and that unit."""
        unit = unit_for(xp, xp.max(absolute(xp.constant(x)), list(range(x.ndim))))
        return x * unit, unit

    def _sigma(
        self, xp: Namespace[TensorT], x: TensorT, unit: TensorT, arrays: Mapping[str, TensorT]
    ) -> tuple[TensorT, TensorT]:
        """Returns sigma and its gradient `outer`. If sigma is zero, the weight passes through."""
        u, v = arrays["u"], arrays["v"]
        rows = [size if a == self.axis else 1 for a, size in enumerate(x.shape)]
        columns = [1 if a == self.axis else size for a, size in enumerate(x.shape)]
        outer = xp.constant(u).reshape(rows) * xp.constant(v).reshape(columns)
        sigma = (x * outer).sum()
        return xp.where(sigma != 0, sigma + 0 * unit, unit), xp.where(sigma != 0, outer, 0.0)
