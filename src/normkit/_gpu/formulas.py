"""Traces a launch's expressions into one Triton function, for its kernel to call.

`FORMULAS(PART, first, second, operands, site, T)` runs one of the public methods of `_Parts`.
`first` and `second` are that method's arguments. `operands` is the kernel's `Operands`, `site` says
where their values lie, and `T` is the kernel's `Tiling`.
"""

import functools
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from normkit._core import expression
from normkit._core.evaluation import evaluate
from normkit._core.expression import Expression, operand
from normkit._core.formulas import PRODUCTS, SUMS, reads_dh
from normkit._core.fusion import DH, DY, NORMALIZED, X
from normkit._core.hoisting import Hoisted
from normkit._core.slots import CHANNELS, ELEMENTS, POSITIONS, SAMPLE_CHANNELS
from normkit._gpu.kernels import functions, tiles
from normkit._gpu.tracing import Symbol, Trace, triton_function

H = operand("h")
"""This operand stands for the norm's input, where a kernel has already computed it."""

_PLACES = {
    CHANNELS: "site.c, site.has_c",
    SAMPLE_CHANNELS: "site.sample_channel, site.has_c",
    POSITIONS: "site.position, site.has_position",
}
# These primitives give zero if all their arguments are zero.
_KEEP_ZERO = (
    "add",
    "sub",
    "mul",
    "barrier",
    "silu",
    "round_to_float16",
    "round_to_bfloat16",
    "round_to_float32",
)
_WORD_BITS, _WORDS = functions.WORD_BITS.value, 3


class Output(NamedTuple):
    target: str  # This names the array itself, or the table of its partial sums.
    role: str
    term: Expression


class TileFormulas(NamedTuple):
    """The expressions that one launch evaluates.

    `h` computes the norm's input. `y`, `g`, `dx` and the outputs read it as the operand `H`.
    """

    dtype: str  # The arithmetic is done in this dtype.
    arrays: tuple[tuple[str, str], ...]  # These are the names and roles of `Operands.arrays`.
    numbers: tuple[str, ...]
    is_padded: bool  # The call has `lengths`, and positions past them must get zeros.
    needs_masks: bool  # Masks are needed if a term may be other than zero outside the tile.
    h: Expression
    hoisted: Hoisted
    y: Expression
    g: Expression
    dx: Expression
    early: tuple[Output, ...]  # These outputs do not read dh, the gradient of h.
    late: tuple[Output, ...]  # These outputs wait for dh.
    of_coefficients: tuple[Output, ...]  # These are the gradients of the hoisted operands.


def number_arguments(numbers: Iterable[float], dtype: str) -> tuple[float, ...]:
    """Returns the numbers, and then a zero for `Trace.barrier`.

    Triton passes the floats in a tuple as float32, so a float64 goes as words of its bits.
    """
    arguments = [float(number) for number in (*numbers, 0.0)]
    if dtype == "float64":
        patterns = [int.from_bytes(struct.pack(">d", number)) for number in arguments]
        shifts = [word * _WORD_BITS for word in range(_WORDS)]
        arguments = [float((bits >> by) % 2**_WORD_BITS) for bits in patterns for by in shifts]
    return tuple(arguments)


def _number(index: int) -> str:
    return f"number(operands.numbers, {index}, T)"


class _Parts:
    """The pieces of code that a kernel can ask for by name.

    A `point` is a `tiles.Point`. `sums` has a tile for each output that is summed by channel.
    """

    def __init__(self, formulas: TileFormulas, xp: Trace) -> None:
        self._xp, self._formulas, self._roles = xp, formulas, dict(formulas.arrays)
        outputs = *formulas.early, *formulas.late
        self._summed = [each for each in outputs if each.role in (CHANNELS, SAMPLE_CHANNELS)]

    def h(self, x: Symbol, _: Symbol) -> Symbol:
        """Returns the norm's input, which is zero outside the tile."""
        (h,) = self._evaluate([self._formulas.h], {X.name: x})
        if self._is_zero_outside(self._formulas.h):
            return h
        return self._xp.emit("tl.where(site.tile.valid, {}, 0.0)", h)

    def coefficients(self, *_: Symbol) -> tuple[Symbol, ...]:
        """Returns the factor, the addend and the offset. The site may be a `tiles.Channels`."""
        offset, factor, addend = self._formulas.hoisted
        template = "tl.broadcast_to({}, site.c.shape)"
        if self._formulas.needs_masks:
            template = "tl.where(site.has_c, {}, 0.0)"
        values = self._evaluate([factor, addend, offset], {})
        return tuple(self._xp.emit(template, value) for value in values)

    def store_coefficient_gradients(self, sums: Symbol, products: Symbol) -> None:
        """Stores the gradients of the factor's and the addend's operands.

        It takes each channel's sums of g and of g · x_hat. The site may be a `tiles.Channels`.
        """
        outputs, known = self._formulas.of_coefficients, {SUMS.name: sums, PRODUCTS.name: products}
        values = self._evaluate([output.term for output in outputs], known)
        for output, value in zip(outputs, values, strict=True):
            self._store(output, _PLACES[SAMPLE_CHANNELS], value)

    def y(self, h: Symbol, normalized: Symbol) -> Symbol:
        (y,) = self._evaluate([self._formulas.y], {H.name: h, NORMALIZED.name: normalized})
        return self._tiled(y)

    def g(self, point: Symbol, _: Symbol) -> Symbol:
        """Returns the gradient of `normalized`, which is zero outside the tile.

        Only `early` makes it zero in the padding.
        """
        (g,) = self._evaluate([self._formulas.g], self._known(point))
        return self._masked(g, point, self._formulas.needs_masks)

    def no_sums(self, *_: Symbol) -> tuple[Symbol, ...]:
        return (self._xp.emit("zeros(T)"),) * max(len(self._summed), 1)

    def early(self, point: Symbol, sums: Symbol) -> tuple[Symbol, tuple[Symbol, ...]]:
        """Stores or adds up the early outputs. Returns g and the new sums."""
        g = self._masked(self.g(point, sums), point, self._formulas.is_padded)
        return g, self._put(self._formulas.early, self._known(point), point, sums)

    def late(self, point: Symbol, dh_and_sums: Symbol) -> tuple[Symbol, tuple[Symbol, ...]]:
        """Stores or adds up the outputs that wait for dh. Returns dx and the new sums."""
        dh, sums = (self._xp.emit(f"{{}}[{index}]", dh_and_sums) for index in range(2))
        known = self._known(point) | {DH.name: dh}
        (dx,) = self._evaluate([self._formulas.dx], known)
        dx = self._masked(dx, point, self._formulas.is_padded)
        return dx, self._put(self._formulas.late, known, point, sums)

    def store_sums(self, sums: Symbol, row: Symbol) -> None:
        """Stores each channel's sums in the row of partial sums that starts at offset `row`."""
        for index, output in enumerate(self._summed):
            total = self._xp.emit(f"channel_sums({{}}[{index}], T)", sums)
            start = f"{self._pointer(output.target)} + {row}"
            self._xp.lines.append(f"store_line({start}, {_PLACES[CHANNELS]}, {total})")

    def _put(
        self, outputs: Sequence[Output], known: Mapping[str, Symbol], point: Symbol, sums: Symbol
    ) -> tuple[Symbol, ...]:
        xp, formulas = self._xp, self._formulas
        new_sums = [xp.emit(f"{{}}[{index}]", sums) for index in range(max(len(self._summed), 1))]
        values = self._evaluate([output.term for output in outputs], known)
        for output, value in zip(outputs, values, strict=True):
            if output.role == ELEMENTS:
                stored = self._masked(value, point, formulas.is_padded)
                xp.lines.append(f"store({self._pointer(output.target)}, site.tile, {stored}, T)")
                continue
            may_leak = formulas.needs_masks or formulas.is_padded or reads_dh(output.term)
            term = self._masked(value, point, may_leak)
            if output.role == POSITIONS:
                total = xp.emit("position_sums({}, T)", term)
                self._store(output, "site.position_slot, site.has_position", total)
            else:
                new_sums[self._summed.index(output)] += term
        return tuple(new_sums)

    def _known(self, point: Symbol) -> dict[str, Symbol]:
        """Returns the point's values by name. Without a norm, dy is among the arrays instead."""
        names = [name for name in (H.name, NORMALIZED.name, DY.name) if name not in self._roles]
        return {name: Symbol(self._xp, f"{point}.{name}") for name in names}

    def _evaluate(self, terms: Sequence[Expression], known: Mapping[str, Symbol]) -> list[Symbol]:
        def read(name: str) -> Symbol:
            return known[name] if name in known else self._read(name)

        # Small operands are loaded first, since the compiler prefers the layout of the last load.
        for name in expression.operands(*terms):
            if self._roles.get(name) in _PLACES:
                read(name)

        # `evaluate` gives numbers the type of some operand, so it needs one. No trace reads it.
        model = operand("model")
        known = {**known, model.name: Symbol(self._xp, "None")}
        values = evaluate(self._xp, [*terms, model], read)[:-1]
        return [self._xp.lifted(value) for value in values]

    def _read(self, name: str) -> Symbol:
        if name in self._formulas.numbers:
            return self._xp.emit(_number(self._formulas.numbers.index(name)))
        if self._roles[name] == ELEMENTS:
            return self._xp.emit(f"load({self._pointer(name)}, site.tile, T)")
        place = _PLACES[self._roles[name]]
        return self._xp.emit(f"narrow(tl.load({self._pointer(name)} + {place}, 0.0), T)")

    def _store(self, output: Output, place: str, value: Symbol) -> None:
        self._xp.lines.append(f"store_line({self._pointer(output.target)}, {place}, {value})")

    def _pointer(self, name: str) -> str:
        return f"operands.arrays[{list(self._roles).index(name)}]"

    def _tiled(self, value: Symbol) -> Symbol:
        return self._xp.emit("tl.broadcast_to({}, site.tile.valid.shape)", value)

    def _masked(self, value: Symbol, point: Symbol, is_needed: bool) -> Symbol:
        if is_needed:
            return self._xp.emit("tl.where({}.valid, {}, 0.0)", point, value)
        return self._tiled(value)

    def _is_zero_outside(self, term: Expression) -> bool:
        """Returns whether a term is zero outside the tile, where elements are read as zeros."""
        return all(
            node == X or node.primitive in _KEEP_ZERO or self._roles.get(node.name) == ELEMENTS
            for node in expression.nodes(term)
        )


def _lines_of(formulas: TileFormulas, part: Callable[..., object]) -> list[str]:
    xp = Trace(formulas.dtype, zero=_number(len(formulas.numbers)))
    result = part(_Parts(formulas, xp), Symbol(xp, "first"), Symbol(xp, "second"))
    return [*xp.lines, f"result = {0 if result is None else result!r}"]


@functools.cache
def compiled(formulas: TileFormulas) -> Any:
    body = []
    for name, part in vars(_Parts).items():
        if not name.startswith("_"):
            body += [f"if PART == {name!r}:", *(f"    {s}" for s in _lines_of(formulas, part))]
    parameters = "PART: tl.constexpr", "first", "second", "operands", "site", "T: tl.constexpr"
    return triton_function("formulas", parameters, body, vars(functions) | vars(tiles))
