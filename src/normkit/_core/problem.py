"""A problem: all that a back end is told about a call."""

import math
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from normkit._core.chain import Chain, inputs_of
from normkit._core.layout import Fold, Shape
from normkit._core.slots import ELEMENTS, GROUPS


class Moments(NamedTuple):
    """A mean and a variance for each group of channels, over all positions."""

    groups: int
    eps: float
    pooled: bool = False  # whether all samples share them
    frozen: bool = False  # whether the running statistics stand in for them
    momentum: float = 0.0
    unbiased: bool = False  # whether the running variance is

    def statistics_size(self, fold: Fold) -> int:
        return 2 * self.groups * (1 if self.pooled else fold.batch)


class Rows(NamedTuple):
    """Statistics for each position, over each group of its channels."""

    eps: float
    centered: bool
    groups: int = 1
    clamped: bool = False  # whether it divides by max(‖x‖, eps), and not by sqrt(variance + eps)

    def statistics_size(self, fold: Fold) -> int:
        positions = fold.batch * fold.outer * fold.inner
        return 2 * self.groups * positions if fold.channels != 0 else 0


class Slices(NamedTuple):
    """A p-norm for each channel. A slice is scaled to its gain, or else down to `max_norm`."""

    p: float
    max_norm: float = 0.0
    eps: float = 0.0

    @property
    def norm(self) -> str:
        """The class of p, which selects a kernel."""
        return {1: "1", 2: "2", math.inf: "max"}.get(self.p, "general")

    def statistics_size(self, fold: Fold) -> int:
        return fold.channels


class Window(NamedTuple):
    """y = x * (k + scale * sum of x² over neighbouring channels) ** -beta."""

    before: int
    after: int
    k: float
    scale: float
    beta: float

    @property
    def power(self) -> str:
        """The class of beta, which selects a kernel."""
        return {0.5: "half", 0.75: "three_quarters", 1: "one"}.get(self.beta, "general")

    def statistics_size(self, fold: Fold) -> int:
        return 0


class Bilinear(NamedTuple):
    """y = x / (u · x v), with the channels as the matrix's rows."""

    def statistics_size(self, fold: Fold) -> int:
        return 1


Reduction = Moments | Rows | Slices | Window | Bilinear


class Stage(Enum):
    """What a back end can be asked to schedule."""

    FORWARD = "forward"
    BACKWARD = "backward"
    BACKWARD_FROM_BOTH = "backward, with a gradient of the second result too"
    PARAMETERS = "backward, without the input's gradient"
    REBUILD = "the result again, from what backward keeps"
    # Moments can be cut after the merge, where the sums of other parts or ranks join. `slopes`
    # has each group's means of the weighted gradient and of its product with the standardized.
    MEASURE = "statistics"
    APPLY = "the result, given statistics"
    MEASURE_GRADIENT = "slopes"
    APPLY_GRADIENT = "the input's gradient, given slopes"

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


class Tape(NamedTuple):
    """What the backward pass reads and writes."""

    chain: Chain
    kept: Mapping[str, str]  # from its name for an array to the forward pass's
    computed: tuple[str, ...]  # the arrays beside "x" whose gradients it computes
    shared: Mapping[str, str]  # for each other trained array, "dx" or "dy", which is its gradient


class Problem(NamedTuple):
    reduction: Reduction
    fold: Fold
    compute_dtype: str
    chain: Chain
    numbers: Mapping[str, float]  # the chain's inputs that are no arrays
    inputs: Mapping[str, Operand]
    results: Mapping[str, Operand]
    output_strides: Shape  # of the results that the caller sees
    updated: tuple[str, ...]  # the inputs that the forward pass changes
    tape: Tape

    @property
    def x(self) -> Operand:
        return self.inputs["x"]

    @property
    def size(self) -> int:
        return math.prod(self.fold)

    @property
    def statistics(self) -> Operand:
        return Operand(GROUPS, (self.reduction.statistics_size(self.fold),), (1,), "float64")

    @property
    def needs_dx(self) -> bool:
        """Whether another array's gradient is a by-product of the input's."""
        early = inputs_of(self.tape.chain.before)
        return bool(early or self.with_role(ELEMENTS)) or "dx" in self.tape.shared.values()

    def with_role(self, role: str) -> list[str]:
        """The arrays whose gradients are computed, of one role."""
        return [name for name in self.tape.computed if self.inputs[name].role == role]

    def chain_in(self, stage: Stage) -> Chain:
        if stage is Stage.REBUILD and self.chain.stores:
            return Chain((), self.chain.after)
        return self.chain if stage.is_forward else self.tape.chain

    def coefficient_steps(self, stage: Stage) -> int:
        """How many steps after the norm change only its coefficients."""
        arrays = self.arrays(stage) | dict(self.inputs)
        varying = [name for name, array in arrays.items() if array.role == ELEMENTS]
        return self.chain_in(stage).coefficient_steps(varying)

    def arrays(self, stage: Stage) -> dict[str, Operand]:
        """All that a stage reads or writes. The gradient of `name` is `d<name>`."""
        known = {**self.inputs, **self.results}
        found = {"statistics": self.statistics}
        if stage in (Stage.FORWARD, Stage.APPLY):
            return found | known
        if stage is Stage.MEASURE:
            return found | dict(self.inputs)
        found |= {name: known[source] for name, source in self.tape.kept.items()}
        if stage is Stage.REBUILD:
            return found | {"y": known["y"]}
        found |= {"dy": known["y"]} | {f"d{name}": known[name] for name in self.tape.computed}
        if stage not in (Stage.PARAMETERS, Stage.MEASURE_GRADIENT):
            found["dx"] = self.x
        if stage is Stage.BACKWARD_FROM_BOTH:
            found["dtotal"] = self.x
        if stage in (Stage.MEASURE_GRADIENT, Stage.APPLY_GRADIENT):
            found["slopes"] = self.statistics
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
