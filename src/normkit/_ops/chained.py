"""What the norms that standardize share: the expressions around them, their checks and formulas."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Generic, NamedTuple

from normkit._core import expression
from normkit._core.activations import Choice
from normkit._core.arrays import ArrayT
from normkit._core.evaluation import evaluate
from normkit._core.expression import Expression
from normkit._core.fusion import DH, DY, NORMALIZED, Fusion, differentiate
from normkit._core.layout import Shape
from normkit._core.problem import BackwardPlan
from normkit._core.slots import CHANNELS, ELEMENTS, SAMPLE_CHANNELS, Slot, Specs
from normkit._ops import checks, keywords
from normkit._ops.checks import ArgumentError
from normkit._ops.namespace import Namespace, TensorT
from normkit._ops.operator import Operator

AFFINE = {"weight": Slot(CHANNELS), "bias": Slot(CHANNELS)}
MODULATION = {"scale": Slot(SAMPLE_CHANNELS), "shift": Slot(SAMPLE_CHANNELS)}


class Standardized(NamedTuple, Generic[TensorT]):
    """A norm's result before its weight and bias."""

    x_hat: TensorT
    pullback: Callable[[TensorT], TensorT]  # from g, the gradient of x_hat, to the input's


def unpack_modulation(modulation: Sequence[ArrayT]) -> dict[str, ArrayT]:
    """The pair's arrays by name. It is the user's argument, and so may be no pair at all."""
    is_pair = isinstance(modulation, tuple | list) and len(modulation) == 2
    if not is_pair or modulation[0] is None or modulation[1] is None:
        found = f"is a {type(modulation).__name__}"
        raise ArgumentError(
            "modulation", found, "a pair of arrays, (scale, shift)", wrong_type=True
        )
    return {"scale": modulation[0], "shift": modulation[1]}


class Chained(Operator):
    """A norm between two elementwise expressions. A subclass says how to standardize."""

    activation: Choice

    offers_inplace = True

    @abstractmethod
    def shapes(self, role: str, x: Shape) -> Sequence[Shape]:
        """The shapes that an array of this role may have, unless it has the input's."""

    @abstractmethod
    def broadcast(self, role: str, array: TensorT, rank: int) -> TensorT:
        """Reshaped to go with the input."""

    @abstractmethod
    def standardize(
        self, xp: Namespace[TensorT], h: TensorT, arrays: Mapping[str, TensorT]
    ) -> Standardized[TensorT]:
        """The norm itself. h is x after the steps that come before the norm."""

    def masked(
        self, xp: Namespace[TensorT], values: TensorT, arrays: Mapping[str, TensorT]
    ) -> TensorT:
        """With zeros in the padding."""
        return values

    def varies_by_sample(self, arrays: Specs) -> bool:
        """Whether the result or an array has one value for each sample and channel."""
        return SAMPLE_CHANNELS in [self.result_role, *(self.role(name, arrays) for name in arrays)]

    def check_arrays(self, arrays: Specs, free: Sequence[str] = ()) -> None:
        """By their roles. The extras, and the `free` parameters, may have any dtype."""
        x = arrays["x"]
        for name, slot in self.slots.items():
            if name == "x" or name not in arrays:
                continue
            if slot.role not in (ELEMENTS, CHANNELS, SAMPLE_CHANNELS):
                continue
            shapes = [x.shape] if slot.role == ELEMENTS else self.shapes(slot.role, x.shape)
            if slot.role == CHANNELS and name not in free:
                checks.parameter(name, arrays[name], x, *shapes)
            else:
                checks.beside(name, checks.float_array(name, arrays[name]), x, *shapes)

    def fusion(self, arrays: Collection[str], dtype: str) -> Fusion:
        return keywords.fusion_of(arrays, dtype, self.activation)

    @property
    def numbers(self) -> dict[str, float]:
        return keywords.numbers_of(self.activation)

    def evaluate(
        self,
        xp: Namespace[TensorT],
        results: Sequence[Expression],
        arrays: Mapping[str, TensorT],
        known: Mapping[str, TensorT] | None = None,
    ) -> list[TensorT]:
        """Expressions of the arrays, and of `known` values that have the input's shape."""

        def read(name: str) -> TensorT | float:
            if known is not None and name in known:
                return known[name]
            return self._aligned(xp, name, arrays) if name in arrays else self.numbers[name]

        x = arrays["x"]
        return [
            xp.zeros_like(x) + value if isinstance(value, float) else value
            for value in evaluate(xp, results, read)
        ]

    def _aligned(self, xp: Namespace[TensorT], name: str, arrays: Mapping[str, TensorT]) -> TensorT:
        """One of the arrays, ready to be combined with x element by element."""
        role = self.role(name, arrays) if name in self.slots else ELEMENTS
        if role == ELEMENTS:
            return self.masked(xp, arrays[name], arrays)
        return self.broadcast(role, arrays[name], arrays["x"].ndim)

    def formula(
        self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT], fusion: Fusion
    ) -> dict[str, TensorT]:
        """h = before(x), x_hat = standardize(h), and y = after(x_hat)."""
        (h,) = self.evaluate(xp, [fusion.before], arrays)
        y = self.after_norm(xp, fusion, arrays, h, self.standardize(xp, h, arrays).x_hat)
        results = {"y": self.masked(xp, y, arrays)}
        if fusion.stores:
            results["total"] = h
        return results | self.update(xp, h, arrays)

    def after_norm(
        self,
        xp: Namespace[TensorT],
        fusion: Fusion,
        arrays: Mapping[str, TensorT],
        h: TensorT,
        normalized: TensorT,
    ) -> TensorT:
        after = expression.replace(fusion.after, fusion.before, expression.operand("h"))
        return self.evaluate(xp, [after], arrays, {"h": h, NORMALIZED.name: normalized})[0]

    def update(
        self, xp: Namespace[TensorT], h: TensorT, arrays: Mapping[str, TensorT]
    ) -> dict[str, TensorT]:
        """The new values of the arrays that are updated."""
        return {}

    def gradient_formula(
        self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT], backward_plan: BackwardPlan
    ) -> dict[str, TensorT]:
        """dy goes back to g, the gradient of x_hat, and g through the norm to dh.

        From these each array gets a term for each element. Their sum is its gradient.
        """
        if DY.name not in arrays:
            return self._gradients_of_total(xp, arrays, backward_plan)
        derivative = backward_plan.derivative
        (h,) = self.evaluate(xp, [derivative.h], arrays)
        x_hat, pullback = self.standardize(xp, h, arrays)
        known = {NORMALIZED.name: x_hat, DY.name: self.upstream(xp, arrays)}
        (g,) = self.evaluate(xp, [derivative.g], arrays, known)
        dh = self.masked(xp, pullback(g), arrays)
        known |= {"g": g, DH.name: dh + arrays["dtotal"] if "dtotal" in arrays else dh}
        terms = expression.replace_in_all(derivative.terms, derivative.g, expression.operand("g"))
        return self._summed(xp, terms, arrays, known)

    def _gradients_of_total(
        self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT], plan: BackwardPlan
    ) -> dict[str, TensorT]:
        """Only the second result has been used. The norm takes no part, since it may be NaN."""
        fusion = plan.fusion._replace(after=NORMALIZED)
        trained = tuple(name for name in plan.computed if name in fusion.operands)
        terms = differentiate(fusion, trained, plan.keeps_h, keeps_y=False).terms
        return self._summed(xp, terms, arrays, {DH.name: arrays["dtotal"]})

    def _summed(
        self,
        xp: Namespace[TensorT],
        terms: Mapping[str, Expression],
        arrays: Mapping[str, TensorT],
        known: Mapping[str, TensorT],
    ) -> dict[str, TensorT]:
        """Evaluates each array's terms, and sums them along the axes that the array lacks."""
        values = self.evaluate(xp, list(terms.values()), arrays, known)
        gradients = {}
        for name, term in zip(terms, values, strict=True):
            sizes = self._aligned(xp, name, arrays).shape if name in arrays else term.shape
            broadcast_axes = [axis for axis in range(term.ndim) if sizes[axis] != term.shape[axis]]
            gradients[name] = xp.sum(term, broadcast_axes)
        return gradients

    def upstream(self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT]) -> TensorT:
        """dy, with the input's shape."""
        return self.masked(xp, arrays["dy"], arrays)
