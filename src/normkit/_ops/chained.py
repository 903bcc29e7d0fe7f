"""What the norms that standardize share: a chain of steps around them, its checks and formulas."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from normkit._core import chain as chains
from normkit._core.activations import Choice
from normkit._core.chain import Chain
from normkit._core.layout import Shape
from normkit._core.problem import Tape
from normkit._core.slots import CELLS, CHANNELS, ELEMENTS, Array, Arrays, Namespace, Slot, Specs
from normkit._ops import checks
from normkit._ops.checks import Refusal
from normkit._ops.operator import Operator

AFFINE = {"weight": Slot(CHANNELS), "bias": Slot(CHANNELS)}
MODULATION = {"scale": Slot(CELLS), "shift": Slot(CELLS)}

Standardized = tuple[Array, Callable[[Array], Array]]
"""The standardized input, and the function from its gradient to the input's."""


def unpack_modulation(modulation: Any) -> dict[str, Any]:
    is_pair = isinstance(modulation, tuple | list) and len(modulation) == 2
    if not is_pair or modulation[0] is None or modulation[1] is None:
        found = f"is a {type(modulation).__name__}"
        raise Refusal("modulation", found, "a pair of arrays, (scale, shift)", wrong_type=True)
    return {"scale": modulation[0], "shift": modulation[1]}


class Chained(Operator):
    activation: Choice

    offers_inplace = True

    @abstractmethod
    def shapes(self, role: str, x: Shape) -> Sequence[Shape]:
        """The shapes that an array of this role may have, unless it has the input's."""

    @abstractmethod
    def broadcast(self, role: str, array: Array, rank: int) -> Array:
        """Reshaped to go with the input."""

    @abstractmethod
    def standardize(self, xp: Namespace, h: Array, arrays: Arrays) -> Standardized: ...

    def masked(self, xp: Namespace, values: Array, arrays: Arrays) -> Array:
        """With zeros in the padding."""
        return values

    def check_arrays(self, arrays: Specs, free: Sequence[str] = ()) -> None:
        """By their roles. The chain's extras, and the `free` parameters, may have any dtype."""
        x = arrays["x"]
        for name, slot in self.slots.items():
            if name in arrays and name != "x" and slot.role in (ELEMENTS, CHANNELS, CELLS):
                shapes = [x.shape] if slot.role == ELEMENTS else self.shapes(slot.role, x.shape)
                if slot.role == CHANNELS and name not in free:
                    checks.parameter(name, arrays[name], x, *shapes)
                else:
                    checks.beside(name, checks.float_array(name, arrays[name]), x, *shapes)

    def chain(self, arrays: Arrays, dtype: str) -> Chain:
        return chains.make_chain(arrays, dtype, self.activation)

    @property
    def numbers(self) -> dict[str, float]:
        return chains.numbers_of(self.activation)

    def reader(self, xp: Namespace, arrays: Arrays) -> chains.Read:
        def read(name: str) -> Array:
            if name not in arrays:  # A number, or an array that no gradient depends on.
                return self.numbers.get(name, 0.0)
            role = ELEMENTS if name == "y" else self.role(name, arrays)
            if role == ELEMENTS:
                return self.masked(xp, arrays[name], arrays)
            return self.broadcast(role, arrays[name], arrays["x"].ndim)

        return read

    def formula(self, xp: Namespace, arrays: Arrays, chain: Chain) -> dict[str, Array]:
        read = self.reader(xp, arrays)
        h = chains.forward(xp, chain.before, read("x"), read)
        y = chains.forward(xp, chain.after, self.standardize(xp, h, arrays)[0], read)
        found = {"y": self.masked(xp, y, arrays)} | ({chain.stores: h} if chain.stores else {})
        return found | self.update(xp, h, arrays)

    def update(self, xp: Namespace, h: Array, arrays: Arrays) -> dict[str, Array]:
        """The new values of the arrays that are updated."""
        return {}

    def gradient_formula(self, xp: Namespace, arrays: Arrays, tape: Tape) -> dict[str, Array]:
        read, (before, after, _) = self.reader(xp, arrays), tape.chain
        standard, pull = self.standardize(xp, chains.forward(xp, before, read("x"), read), arrays)
        g, terms = chains.backward(xp, after, standard, read, self.masked(xp, arrays["dy"], arrays))
        dh = self.masked(xp, pull(g), arrays)
        dx, early_terms = chains.backward(xp, before, read("x"), read, dh)
        found = {"x": dx}
        for name in tape.computed:
            term = (terms | early_terms)[name]
            sizes = read(name).shape if name in arrays else term.shape
            found[name] = xp.sum(term, [a for a in range(term.ndim) if sizes[a] != term.shape[a]])
        return found
