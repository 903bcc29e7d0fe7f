"""A norm between two elementwise expressions: its record, its check and its formulas.

This is the one form of a fused norm. The expressions read x, the tensors t0, t1 and so on, and the
numbers n0, n1 and so on, each series in the order of first use. Equal calls therefore share a
kernel, whether keywords or the `torch.compile` back end have made them.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, Self

from normkit._core import expression
from normkit._core.activations import ACTIVATIONS
from normkit._core.arrays import ArrayT, Shaped
from normkit._core.evaluation import evaluate
from normkit._core.expression import Expression
from normkit._core.fusion import DH, DY, NORMALIZED, NUMBERS, TENSORS, Fusion, X, differentiate
from normkit._core.layout import Shape
from normkit._core.problem import BackwardPlan
from normkit._core.slots import CHANNELS, ELEMENTS, SAMPLE_CHANNELS, ArraySpec, Slot, Specs
from normkit._ops import checks, keywords, roles
from normkit._ops.checks import ArgumentError
from normkit._ops.namespace import Namespace, TensorT
from normkit._ops.operator import INPUT, Operator

SLOTS = INPUT | dict.fromkeys(TENSORS, Slot(ELEMENTS))
STEP_FIELDS = "expressions", "tensor_names", "tensor_roles", "frozen_tensors", "number_values"
"""These fields say what stands around the norm. A record's other fields are the norm's own."""


class Standardized(NamedTuple, Generic[TensorT]):
    """A norm's result before its weight and bias."""

    x_hat: TensorT
    pullback: Callable[[TensorT], TensorT]  # It turns g, the gradient of x_hat, into the input's.


def _no_steps() -> Fusion:
    """Dynamo can trace these globals, but not the same objects as default arguments."""
    return Fusion(X, NORMALIZED, False)


@dataclass(frozen=True, kw_only=True)
class Chained(Operator):
    """A subclass checks the norm's own attributes, and says how to standardize."""

    expressions: Fusion = field(default_factory=_no_steps)
    tensor_names: tuple[str, ...] = ()
    """If keywords gave t0, t1 and so on, errors and gradients use these names for them."""
    tensor_roles: tuple[str, ...] = ()
    frozen_tensors: tuple[str, ...] = ()  # These get no gradient.
    number_values: tuple[float, ...] = ()

    slots = SLOTS
    offers_inplace = True
    has_norm: ClassVar[bool] = True
    mixes_precisions: ClassVar[bool] = False
    """If this is true, the keywords `weight` and `bias` may have any float dtype."""

    @classmethod
    @abstractmethod
    def check_norm(cls, arrays: Specs, *attributes: Any, **named: Any) -> Self:
        """Returns the record of the bare norm, or raises an `ArgumentError`."""

    @abstractmethod
    def channel_axes(self, rank: int) -> list[int]:
        """Returns the axes along which a weight varies, rising."""

    @abstractmethod
    def modulation_forms(self, x: Shape) -> list[tuple[Shape, str]]:
        """Returns the shapes that `scale`, `shift` and `offset` may have, each with its role."""

    @abstractmethod
    def standardize(
        self, xp: Namespace[TensorT], h: TensorT, arrays: Mapping[str, TensorT]
    ) -> Standardized[TensorT]:
        """Applies the norm itself to h, which is x after the steps that come before the norm."""

    # These methods check a call.

    @classmethod
    def check(cls, arrays: Specs, **attributes: Any) -> Self:
        """Beside the norm's own attributes, a call has either keywords or `expressions`."""
        steps = {
            name: attributes.pop(name)
            for name in (*STEP_FIELDS, *keywords.OPTIONS)
            if name in attributes
        }
        norm = cls.check_norm(arrays, **attributes)
        if "expressions" in steps:
            op = cls(**(norm.attributes | steps))
            checks.expressions(op.expressions, op.in_slots(arrays), op.number_values, cls.has_norm)
        else:
            op = cls(**(norm.attributes | keywords.translate(arrays, **steps)._asdict()))
        checked: dict[str, Any] = {
            "tensor_roles": op._check_tensors(op.in_slots(arrays)),
            "number_values": tuple([checks.real("a number", each) for each in op.number_values]),
        }
        return cls(**(op.attributes | checked))

    def _check_tensors(self, arrays: Specs) -> tuple[str, ...]:
        """Returns the roles of t0, t1 and so on."""
        x, slots = arrays["x"], [slot for slot in TENSORS if slot in arrays]
        if self.tensor_names:
            named = zip(self.tensor_names, slots, strict=True)
            return tuple([self._check_keyword(name, arrays[slot], x) for name, slot in named])
        if len(self.tensor_roles) != len(slots):
            raise ArgumentError("tensor_roles", f"is {self.tensor_roles}", f"one each for {slots}")
        channel_axes = self.channel_axes(len(x.shape))
        if self.varies_by_sample and 0 in channel_axes:
            raise ArgumentError("role", "is per sample", "another where axis 0 has the channels")
        for slot, role in zip(slots, self.tensor_roles, strict=True):
            roles.check(slot, role, arrays[slot], x, channel_axes)
        return self.tensor_roles

    def _check_keyword(self, name: str, array: ArraySpec, x: ArraySpec) -> str:
        """Returns the role of the keyword's array."""
        role = keywords.ROLES[name]
        if role == SAMPLE_CHANNELS:
            forms = self.modulation_forms(x.shape)
        else:
            forms = [(self._channel_sizes(x.shape) if role == CHANNELS else x.shape, role)]
        shapes = [shape for shape, _ in forms]
        if role == CHANNELS and not self.mixes_precisions:
            checks.parameter(name, array, x, *shapes)
        else:
            checks.beside(name, checks.float_array(name, array), x, *shapes)
        if name == "residual" and array.dtype != x.dtype:
            expected = f"the input's, {x.dtype}"
            raise ArgumentError(name, f"has dtype {array.dtype}", expected, wrong_type=True)
        return [role for shape, role in forms if checks.matches(array.shape, shape)][-1]

    def _channel_sizes(self, x: Sequence[int]) -> Shape:
        return tuple([x[axis] for axis in self.channel_axes(len(x))])

    # These methods describe the checked call.

    @property
    def attributes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*STEP_FIELDS, *self.__match_args__)}

    @classmethod
    def slot_for(cls, argument: str) -> Slot:
        return Slot(keywords.ROLES[argument]) if argument in keywords.ROLES else cls.slots[argument]

    def in_slots(self, arrays: Mapping[str, ArrayT]) -> dict[str, ArrayT]:
        slots = dict(zip(self.tensor_names, TENSORS, strict=False))
        return {slots.get(name, name): array for name, array in arrays.items()}

    def argument_for(self, slot: str) -> str:
        return dict(zip(TENSORS, self.tensor_names, strict=False)).get(slot, slot)

    def role(self, name: str) -> str:
        return self.tensor_roles[TENSORS.index(name)] if name in TENSORS else self.slots[name].role

    def is_trained(self, name: str) -> bool:
        return self.slots[name].trained and name not in self.frozen_tensors

    @property
    def varies_by_sample(self) -> bool:
        """Whether the result or an operand has one value for each sample and channel."""
        return SAMPLE_CHANNELS in (self.result_role, *self.tensor_roles)

    def fusion(self, dtype: str) -> Fusion:
        before, after, stores = self.expressions
        if not stores:
            return self.expressions
        # The norm sees the second result as the caller does.
        total = expression.rounded(before, dtype)
        return Fusion(total, expression.replace(after, before, total), stores)

    @property
    def numbers(self) -> dict[str, float]:
        return dict(zip(NUMBERS, self.number_values, strict=False))

    @property
    def activations(self) -> list[str]:
        """The names of the activations that follow the norm, for reports."""
        return [
            node.primitive
            for node in expression.nodes(self.expressions.after)
            if node.primitive in ACTIVATIONS and expression.contains(node, NORMALIZED)
        ]

    def affine(self, arrays: Mapping[str, Shaped]) -> keywords.Affine:
        """Finds the weight and the bias that a framework's own norm could take as they are."""
        sizes = self._channel_sizes(arrays["x"].shape)
        parameters = [
            slot
            for slot, role in zip(TENSORS, self.tensor_roles, strict=False)
            if role == CHANNELS and checks.matches(arrays[slot].shape, sizes)
        ]
        return keywords.affine_part(self.expressions.after, parameters)

    # These methods compute it in a framework's primitives.

    def masked(
        self, xp: Namespace[TensorT], values: TensorT, arrays: Mapping[str, TensorT]
    ) -> TensorT:
        """Returns the values with zeros in the padding, if there is any."""
        return values

    def broadcast(self, role: str, array: TensorT, rank: int) -> TensorT:
        """Gives a keyword's array the input's rank. A static graph may not know the sizes."""
        if array.ndim == rank:
            return array
        shape = [1] * rank
        axes = roles.axes_of(role, rank, self.channel_axes(rank))
        for axis, size in zip(axes, array.shape, strict=True):
            shape[axis] = size
        return array.reshape(shape)

    def evaluate(
        self,
        xp: Namespace[TensorT],
        results: Sequence[Expression],
        arrays: Mapping[str, TensorT],
        known: Mapping[str, TensorT] | None = None,
    ) -> list[TensorT]:
        """Computes expressions of the arrays, and of `known` values that have the input's shape."""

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
        """Returns one of the arrays, ready to be combined with x element by element."""
        role, x = self.role(name) if name in self.slots else ELEMENTS, arrays["x"]
        if role == ELEMENTS:
            return self.masked(xp, arrays[name], arrays)
        if self.tensor_names:
            return self.broadcast(role, arrays[name], x.ndim)
        return arrays[name].reshape(roles.shape_of(role, tuple(x.shape), self.channel_axes(x.ndim)))

    def formula(
        self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT], fusion: Fusion
    ) -> dict[str, TensorT]:
        """Computes h = before(x), x_hat = standardize(h), and y = after(x_hat)."""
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
        """Returns the new values of the arrays that are updated."""
        return {}

    def gradient_formula(
        self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT], backward_plan: BackwardPlan
    ) -> dict[str, TensorT]:
        """Takes dy back to g, the gradient of x_hat, and g through the norm to dh.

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
        """Differentiates the second result alone. The norm takes no part, since it may be NaN."""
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
        """Returns dy with the input's shape."""
        return self.masked(xp, arrays["dy"], arrays)
