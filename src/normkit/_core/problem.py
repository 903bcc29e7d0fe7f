"""A problem is all that a device is told about a call."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from normkit._core import expression
from normkit._core.arrays import ArrayT
from normkit._core.fusion import DH, Derivative, Fusion, differentiate
from normkit._core.layout import CollapsedShape, Shape
from normkit._core.slots import ELEMENTS, GROUPS, POSITIONS, as_float


class Moments(NamedTuple):
    """A mean and a variance for each group of channels, over all positions."""

    groups: int
    eps: float
    pooled: bool = False  # All samples share their statistics.
    frozen: bool = False  # The running statistics stand in for those of the input.
    momentum: float = 0.0
    unbiased: bool = False  # The running variance is the unbiased one.

    def statistics_size(self, collapsed: CollapsedShape) -> int:
        return 2 * self.groups * (1 if self.pooled else collapsed.batch)


class Rows(NamedTuple):
    """Statistics for each position, over each group of its channels."""

    eps: float
    centered: bool
    groups: int = 1
    clamped: bool = False  # The divisor is max(‖x‖, eps), and not sqrt(variance + eps).

    def statistics_size(self, collapsed: CollapsedShape) -> int:
        positions = collapsed.batch * collapsed.outer * collapsed.inner
        return 2 * self.groups * positions if collapsed.channels != 0 else 0


class Slices(NamedTuple):
    """A p-norm for each channel. A slice is scaled to its gain, or else down to `max_norm`."""

    p: float
    max_norm: float = 0.0
    eps: float = 0.0

    @property
    def norm(self) -> str:
        """The class of p, which selects a kernel."""
        return {1: "1", 2: "2", math.inf: "max"}.get(self.p, "general")

    def statistics_size(self, collapsed: CollapsedShape) -> int:
        return collapsed.channels


class Window(NamedTuple):
    """Local response norm's y = x * (k + scale * sum of x² over neighbouring channels) ** -beta."""

    before: int
    after: int
    k: float
    scale: float
    beta: float

    @property
    def power(self) -> str:
        """The class of beta, which selects a kernel."""
        return {0.5: "half", 0.75: "three_quarters", 1: "one"}.get(self.beta, "general")

    @property
    def largest_base(self) -> float:
        """The largest base that float32 serves: the gradient's base ** -(beta + 1) must survive.

        A general power goes through a logarithm, whose rounding error grows with it.
        """
        bits = 40 if self.power == "general" else 80
        return float(2.0 ** (bits / (1 + abs(self.beta))))

    def statistics_size(self, collapsed: CollapsedShape) -> int:
        return 0


class Bilinear(NamedTuple):
    """Spectral norm's scaling y = x / (u · x v), with the channels as the matrix's rows.

    Sums and maps could compute this, but in three or four native calls for each pass, which slows
    small weights. They also have no way to leave float32 where the divisor is out of its range.
    """

    def statistics_size(self, collapsed: CollapsedShape) -> int:
        return 1


class NoNorm(NamedTuple):
    """A map, or a sum: the role of the result says which."""

    def statistics_size(self, collapsed: CollapsedShape) -> int:
        return 0


Reduction = Moments | Rows | Slices | Window | Bilinear | NoNorm


class Stage(Enum):
    """A pass, or part of a pass, that a device can be asked to schedule."""

    FORWARD = "forward"
    BACKWARD = "backward"
    BACKWARD_FROM_BOTH = "backward, with a gradient of the second result too"
    PARAMETERS = "backward, without the input's gradient"
    REBUILD = "the result again, from what backward keeps"
    # Moments can be cut after the merge, where the sums of other parts or ranks join.
    # `gradient_means` has each group's means of g and of g · x_hat, where g is x_hat's gradient.
    MEASURE = "statistics"
    APPLY = "the result, given statistics"
    MEASURE_GRADIENT = "gradient_means"
    APPLY_GRADIENT = "the input's gradient, given gradient_means"

    @property
    def is_forward(self) -> bool:
        return self in (Stage.FORWARD, Stage.REBUILD, Stage.MEASURE, Stage.APPLY)


class Operand(NamedTuple):
    """An array as kernels see it."""

    role: str
    shape: Shape
    strides: Shape
    dtype: str

    @property
    def form(self) -> tuple[Shape, Shape, str]:
        return self.shape, self.strides, self.dtype


@dataclass
class BackwardPlan:
    """A record of what the backward pass reads and writes."""

    fusion: Fusion
    # This maps the backward pass's name for an array to the forward pass's.
    kept: Mapping[str, str]
    # The pass computes the gradients of these arrays, beside that of "x".
    computed: tuple[str, ...]
    shared: Mapping[str, str]  # Each other trained array has "dx" or "dy" itself as its gradient.

    def __post_init__(self) -> None:
        own = {name: f"d{name}" for name in ("x", *self.computed)}
        self.sources = list((own | dict(self.shared)).items())

    @property
    def shares_dx(self) -> bool:
        """Whether the input's gradient is another array's too."""
        return "dx" in self.shared.values()

    @property
    def keeps_h(self) -> bool:
        """Whether "x" is the norm's input, which the forward pass returned as "total"."""
        return self.kept["x"] == "total"

    @property
    def keeps_y(self) -> bool:
        return "y" in self.kept

    @property
    def derivative(self) -> Derivative:
        return differentiate(self.fusion, self.computed, self.keeps_h, self.keeps_y)

    @property
    def h_is_a_plain_sum(self) -> bool:
        """Whether each array that h reads has h's own gradient, or none."""
        reads_computed = set(expression.operands(self.fusion.before)) & set(self.computed)
        return self.derivative.terms["x"] == DH and not reads_computed

    def by_input(self, gradients: Mapping[str, ArrayT]) -> dict[str, ArrayT]:
        """Returns each input's gradient, from those of "dx", "dy" and `d<name>` that are given."""
        return {name: gradients[source] for name, source in self.sources if source in gradients}


class Problem(NamedTuple):
    reduction: Reduction
    collapsed: CollapsedShape
    compute_dtype: str
    fusion: Fusion
    numbers: Mapping[str, float]  # These are the fusion's operands that are no arrays.
    inputs: Mapping[str, Operand]
    results: Mapping[str, Operand]
    output_strides: Shape  # The caller sees the results in these strides.
    updated: tuple[str, ...]  # The forward pass changes these inputs.
    backward_plan: BackwardPlan

    @property
    def x(self) -> Operand:
        return self.inputs["x"]

    @property
    def dx(self) -> Operand:
        return self.x._replace(dtype=as_float(self.x.dtype))

    @property
    def gradients(self) -> dict[str, Operand]:
        """The gradients that the backward pass computes beside "dx"."""
        return {f"d{name}": self.inputs[name] for name in self.backward_plan.computed}

    @property
    def changes_layout(self) -> bool:
        return self.x.strides != self.output_strides

    def as_returned(self, result: str) -> Operand:
        """Returns a result's operand in the strides that the caller sees."""
        found = self.results[result]
        return found._replace(strides=self.output_strides) if found.role == ELEMENTS else found

    @property
    def size(self) -> int:
        return math.prod(self.collapsed)

    @property
    def statistics(self) -> Operand:
        return Operand(GROUPS, (self.reduction.statistics_size(self.collapsed),), (1,), "float64")

    @property
    def needs_dx(self) -> bool:
        """Whether another array's gradient is a by-product of the input's."""
        plan = self.backward_plan
        if plan.shares_dx:
            return True
        if isinstance(self.reduction, NoNorm):
            return False
        terms = [plan.derivative.terms[name] for name in plan.computed]
        waits_for_dh = DH.name in expression.operands(*terms)
        return waits_for_dh or bool(self.with_role(ELEMENTS) or self.with_role(POSITIONS))

    def with_role(self, role: str) -> list[str]:
        """Returns the arrays of one role whose gradients are computed."""
        return [name for name in self.backward_plan.computed if self.inputs[name].role == role]

    @property
    def can_rebuild(self) -> bool:
        """Whether the result follows, bit for bit, from what the backward pass keeps."""
        plan, fusion = self.backward_plan, self.fusion
        if plan.keeps_y or (plan.keeps_h and fusion.reads_x_after_norm):
            return False
        if fusion.stores and not plan.keeps_h and isinstance(self.reduction, Moments):
            # A sweep that does not store h may fuse its last product with the centering.
            return False
        needed = fusion.given_h().operands if plan.keeps_h else fusion.operands
        return set(needed) <= {*plan.kept, *self.numbers}

    def arrays(self, stage: Stage) -> dict[str, Operand]:
        """Returns the arrays that a stage reads or writes. The gradient of `name` is `d<name>`."""
        known = {**self.inputs, **self.results}
        found = {"statistics": self.statistics}
        if stage in (Stage.FORWARD, Stage.APPLY):
            return found | known
        if stage is Stage.MEASURE:
            return found | dict(self.inputs)
        found |= {name: known[source] for name, source in self.backward_plan.kept.items()}
        if stage is Stage.REBUILD:
            return found | {"y": known["y"]}
        found |= {"dy": known["y"]} | self.gradients
        if stage not in (Stage.PARAMETERS, Stage.MEASURE_GRADIENT):
            found["dx"] = self.dx
        if stage is Stage.BACKWARD_FROM_BOTH:
            found["dtotal"] = self.dx
        if stage in (Stage.MEASURE_GRADIENT, Stage.APPLY_GRADIENT):
            found["gradient_means"] = self.statistics
        return found


class Join(NamedTuple):
    """Merges the moments of several ranks, in their order, and moves the running statistics.

    Each of "parts", and the resulting "statistics", is a mean and a variance for each group, and
    then the number of values behind them.
    """

    ranks: int
    groups: int
    momentum: float
    running: Mapping[str, Operand]

    @property
    def arrays(self) -> dict[str, Operand]:
        size = 2 * self.groups + 1
        return {
            "statistics": Operand(GROUPS, (size,), (1,), "float64"),
            "parts": Operand(GROUPS, (self.ranks * size,), (1,), "float64"),
            **self.running,
        }
