"""An operator's record provides its arrays, its check, its lowering and its formulas.

Front ends work through this interface alone, so a new operator needs no new route in them.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

from normkit._core.arrays import ArrayT
from normkit._core.fusion import Fusion
from normkit._core.layout import CollapsedShape, Order, Shape, contiguous_order
from normkit._core.problem import BackwardPlan, Reduction
from normkit._core.slots import ELEMENTS, WIDE_DTYPES, Slot, Specs
from normkit._ops.namespace import Namespace, TensorT

INPUT = {"x": Slot(ELEMENTS)}


Attributes = Mapping[str, object]
"""These are a call's unchecked arguments that are no arrays, by the names that `check` takes."""


class Operator(ABC):
    """A record is a frozen dataclass of a call's checked attributes.

    Its methods get only the arrays that are present. `check` takes them by the caller's names, and
    all others by the names of the slots, which `in_slots` gives.
    """

    name: ClassVar[str]
    slots: ClassVar[Mapping[str, Slot]] = INPUT
    argument_names: ClassVar[Mapping[str, str]] = {}
    """Errors use these names for the slots that the public functions call otherwise."""
    offers_inplace: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def check(cls, arrays: Specs, *attributes: Any, **named: Any) -> Self:
        """Returns the record, or raises an `ArgumentError`. Each record names its attributes."""

    @property
    def attributes(self) -> dict[str, Any]:
        """The fields by name, from which `check` or the constructor makes this record again."""
        return {name: getattr(self, name) for name in self.__match_args__}  # type: ignore[attr-defined]

    @classmethod
    def slot_for(cls, argument: str) -> Slot:
        """Describes one of the arrays that `check` takes."""
        return cls.slots[argument]

    def in_slots(self, arrays: Mapping[str, ArrayT]) -> dict[str, ArrayT]:
        """Returns the checked arrays under the names of their slots."""
        return dict(arrays)

    def argument_for(self, slot: str) -> str:
        """Returns the caller's name for the array in this slot."""
        return slot

    # These methods say how the operator is lowered.

    @abstractmethod
    def collapse(self, arrays: Specs, order: Order) -> CollapsedShape | None:
        """Returns how kernels see a dense input in this order, or None if they cannot read it."""

    @abstractmethod
    def reduction(self, arrays: Specs, collapsed: CollapsedShape) -> Reduction:
        """Returns what the kernels are asked to compute."""

    def readable_order(self, shape: Shape) -> Order:
        """Returns an order for which `collapse` always succeeds."""
        return contiguous_order(shape)

    @property
    def has_kernels(self) -> bool:
        return True

    def role(self, name: str) -> str:
        return self.slots[name].role

    def is_trained(self, name: str) -> bool:
        return self.slots[name].trained

    @property
    def result_role(self) -> str:
        return ELEMENTS

    def result_shape(self, x: Shape) -> Shape:
        return x

    def fusion(self, dtype: str) -> Fusion:
        """Returns what surrounds the norm, for an input of this dtype."""
        return Fusion()

    @property
    def numbers(self) -> dict[str, float]:
        """The fusion's operands that are no arrays."""
        return {}

    def updated(self, arrays: Collection[str]) -> tuple[str, ...]:
        """Returns the arrays that the forward pass changes in place."""
        return ()

    def compute_dtype(self, dtype: str) -> str:
        return "float64" if dtype in WIDE_DTYPES else "float32"

    # The formulas are written in primitives that can be differentiated to any order.

    @abstractmethod
    def formula(
        self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT], fusion: Fusion
    ) -> dict[str, TensorT]:
        """Returns the results, and the new value of each array that is updated."""

    @abstractmethod
    def gradient_formula(
        self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT], backward_plan: BackwardPlan
    ) -> dict[str, TensorT]:
        """Returns the gradients of "x" and `computed`, from "dy", "statistics" and what is kept."""
