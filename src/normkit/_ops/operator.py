"""What an operator's record provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from normkit._core.chain import Chain
from normkit._core.layout import Fold, Order, Shape, contiguous_order
from normkit._core.problem import Reduction, Tape
from normkit._core.slots import ELEMENTS, Array, Arrays, Namespace, Slot, Specs

INPUT = {"x": Slot(ELEMENTS)}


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
    def check(cls, arrays: Specs, *attributes: Any, **named: Any) -> Self: ...

    @property
    def attributes(self) -> tuple[Any, ...]:
        """From which `check` makes this record again."""
        return tuple(getattr(self, name) for name in self.__match_args__)  # type: ignore[attr-defined]

    # How it lowers.

    @abstractmethod
    def fold(self, arrays: Specs, order: Order) -> Fold | None:
        """How kernels see a dense input in this order, or None if they cannot read it."""

    @abstractmethod
    def reduction(self, arrays: Specs, fold: Fold) -> Reduction: ...

    def readable_order(self, shape: Shape) -> Order:
        """An order that always folds."""
        return contiguous_order(shape)

    @property
    def has_kernels(self) -> bool:
        return True

    def role(self, name: str, arrays: Arrays) -> str:
        return self.slots[name].role

    def chain(self, arrays: Arrays, dtype: str) -> Chain:
        return Chain()

    @property
    def numbers(self) -> dict[str, float]:
        """The chain's inputs that are no arrays."""
        return {}

    def updated(self, arrays: Arrays) -> tuple[str, ...]:
        """The arrays that the forward pass changes in place."""
        return ()

    def compute_dtype(self, dtype: str) -> str:
        return "float64" if dtype == "float64" else "float32"

    # What it computes, in primitives that can be differentiated to any order.

    @abstractmethod
    def formula(self, xp: Namespace, arrays: Arrays, chain: Chain) -> dict[str, Array]:
        """The results, and the new value of each array that is updated."""

    @abstractmethod
    def gradient_formula(self, xp: Namespace, arrays: Arrays, tape: Tape) -> dict[str, Array]:
        """From what the tape keeps, "statistics" and "dy": the gradients of "x" and `computed`."""
