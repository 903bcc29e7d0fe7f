"""What an operator's record provides: its arrays, its check, its lowering and its formulas.

Front ends work through this interface alone, so a new operator needs no new route in them.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

from normkit._core.arrays import Shaped
from normkit._core.fusion import Fusion
from normkit._core.layout import CollapsedShape, Order, Shape, contiguous_order
from normkit._core.problem import BackwardPlan, Reduction
from normkit._core.slots import ELEMENTS, WIDE_DTYPES, Slot, Specs
from normkit._ops.namespace import Namespace, TensorT

INPUT = {"x": Slot(ELEMENTS)}


Attributes = Mapping[str, object]
"""A call's arguments that are no arrays, by the names of its record's fields, and unchecked."""


class Operator(ABC):
    """Checked attributes, as a frozen dataclass. Its fields are the attributes of `check`.

    Every method gets only the arrays that are present.
    """

    name: ClassVar[str]
    slots: ClassVar[Mapping[str, Slot]] = INPUT
    argument_names: ClassVar[Mapping[str, str]] = {}
    """What users call an array, where that is not its slot's name."""
    offers_inplace: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def check(cls, arrays: Specs, *attributes: Any, **named: Any) -> Self:
        """The record, or an `ArgumentError`. `Any` lets each record name its own attributes."""

    @property
    def attributes(self) -> dict[str, Any]:
        """The fields by name, from which `check` or the constructor makes this record again."""
        return {name: getattr(self, name) for name in self.__match_args__}  # type: ignore[attr-defined]

    # How it lowers.

    @abstractmethod
    def collapse(self, arrays: Specs, order: Order) -> CollapsedShape | None:
        """How kernels see a dense input in this order, or None if they cannot read it."""

    @abstractmethod
    def reduction(self, arrays: Specs, collapsed: CollapsedShape) -> Reduction:
        """What the kernels are asked to compute."""

    def readable_order(self, shape: Shape) -> Order:
        """An order for which `collapse` always succeeds."""
        return contiguous_order(shape)

    @property
    def has_kernels(self) -> bool:
        return True

    def role(self, name: str, arrays: Mapping[str, Shaped]) -> str:
        return self.slots[name].role

    def is_trained(self, name: str) -> bool:
        return self.slots[name].trained

    @property
    def result_role(self) -> str:
        return ELEMENTS

    def result_shape(self, x: Shape) -> Shape:
        return x

    def fusion(self, arrays: Collection[str], dtype: str) -> Fusion:
        """What surrounds the norm, given the names of the arrays and the input's dtype."""
        return Fusion()

    @property
    def numbers(self) -> dict[str, float]:
        """The fusion's operands that are no arrays."""
        return {}

    def updated(self, arrays: Collection[str]) -> tuple[str, ...]:
        """The arrays that the forward pass changes in place."""
        return ()

    def compute_dtype(self, dtype: str) -> str:
        return "float64" if dtype in WIDE_DTYPES else "float32"

    # What it computes, in primitives that can be differentiated to any order.

    @abstractmethod
    def formula(
        self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT], fusion: Fusion
    ) -> dict[str, TensorT]:
        """The results, and the new value of each array that is updated."""

    @abstractmethod
    def gradient_formula(
        self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT], backward_plan: BackwardPlan
    ) -> dict[str, TensorT]:
        """From what the plan keeps, "statistics" and "dy": the gradients of "x" and `computed`."""
