"""Derives one Triton function from a chain, for kernels to call.

`CHAIN(PART, first, second, links, site, T)` runs one of the methods of `_Parts` below. `links` is
(the chain's arrays and gradients, its number), and `site` is (tile, channels, cells, their mask).
"""

import functools
import hashlib
import linecache
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton

from normkit._core import chain as chains
from normkit._core.chain import Chain, Step
from normkit._core.slots import CELLS, CHANNELS, ELEMENTS
from normkit._gpu.kernels import precision, tiles
from normkit._gpu.tracing import Symbol, Trace


class Links(NamedTuple):
    """A chain, and the names and roles of the arrays that kernels get for it."""

    chain: Chain
    affine: int  # how many steps after the norm go into coefficients
    arrays: tuple[tuple[str, str], ...]
    numbers: tuple[str, ...]
    summed: tuple[str, ...]  # the arrays that have a plane in `totals`


class _Parts:
    """Each takes two values, or tuples of them, and returns what a kernel needs."""

    def __init__(self, links: Links) -> None:
        self._xp, self._links, self._roles = Trace(), links, dict(links.arrays)
        self._early = links.chain.before
        self._affine, self._late = (
            links.chain.after[: links.affine],
            links.chain.after[links.affine :],
        )

    def before(self, x: Symbol, _: Any) -> Any:
        return chains.forward(self._xp, self._early, x, self._read)

    def coefficients(self, *_: Any) -> Any:
        """The factor, the addend, and what is added before the norm."""
        zero = self._xp.emit("narrow(tl.full(site[1].shape, 0.0, tl.float32), T)")
        found = *chains.coefficients(self._affine, self._read), self.before(zero, None)
        return tuple(value if isinstance(value, Symbol) else zero + value for value in found)

    def after(self, z: Symbol, _: Any) -> Any:
        return chains.forward(self._xp, self._late, z, self._read)

    def after_gradient(self, z: Symbol, dy: Symbol) -> Any:
        """The gradient of z, and then the later steps' terms."""
        g, terms = chains.backward(self._xp, self._late, z, self._read, dy)
        return g, *(terms[name] for name in self._trained(self._late))

    def store_terms(self, terms: Symbol, valid: Symbol) -> None:
        """Given what `after_gradient` returned: the gradients that have elements."""
        for index, name in enumerate(self._trained(self._late), 1):
            if self._roles[f"d{name}"] == ELEMENTS:
                self._store(
                    name, self._xp.emit(f"tl.where({{}}, {{}}[{index}], 0.0)", valid, terms)
                )

    def no_sums(self, *_: Any) -> Any:
        return (self._xp.emit("zeros(T)"),) * max(len(self._links.summed), 1)

    def add_terms(self, sums: Symbol, terms: Symbol) -> Any:
        places = [self._trained(self._late).index(name) + 1 for name in self._links.summed]
        added = (f"{{}}[{plane}] + {{}}[{place}]" for plane, place in enumerate(places))
        return tuple(self._xp.emit(text, sums, terms) for text in added) or sums

    def store_sums(self, sums: Symbol, totals: Symbol) -> None:
        """`totals` is this program's places in the first plane, and the planes' distance."""
        for plane, name in enumerate(self._links.summed):
            self._total(name, self._xp.emit(f"channel_sums({{}}[{plane}], T)", sums), totals)

    def before_gradient(self, x: Symbol, dh: Symbol) -> Any:
        dx, terms = chains.backward(self._xp, self._early, x, self._read, dh)
        for name, term in terms.items():
            self._store(name, term)
        return dx

    def store_coefficient_gradients(self, sums: Symbol, totals: Symbol) -> None:
        """`sums` is a sample's sums of the gradient, and of its product with the standardized."""
        pair = (self._xp.emit(f"{{}}[{index}]", sums) for index in (0, 1))
        for name, term in chains.coefficient_gradients(self._affine, self._read, *pair).items():
            if name in self._links.summed:
                self._total(name, term, totals)
            elif f"d{name}" in self._roles:
                self._store(name, term)

    def _trained(self, steps: Sequence[Step]) -> list[str]:
        return [name for name in chains.inputs_of(steps) if f"d{name}" in self._roles]

    def _pointer(self, name: str) -> str:
        return f"links[0][{list(self._roles).index(name)}]"

    def _read(self, name: str) -> Any:
        if name not in self._roles:  # A number, or an array that no gradient depends on.
            return (
                self._xp.emit("demoted(exact(links[1]), T)") if name in self._links.numbers else 0.0
            )
        if self._roles[name] == ELEMENTS:
            return self._xp.emit(f"load({self._pointer(name)}, site[0], T)")
        return self._xp.emit(f"narrow(tl.load({self._place(name)}, site[3], 0.0), T)")

    def _place(self, name: str) -> str:
        return f"{self._pointer(name)} + site[{ {CHANNELS: 1, CELLS: 2}[self._roles[name]] }]"

    def _store(self, name: str, term: Symbol) -> None:
        gradient = f"d{name}"
        if self._roles.get(gradient) == ELEMENTS:
            self._xp.emit(f"store({self._pointer(gradient)}, site[0], {{}}, T)", term)
        elif gradient in self._roles:
            value = f"rounded({{}}, {self._pointer(gradient)})"
            self._xp.emit(f"tl.store({self._place(gradient)}, {value}, site[3])", term)

    def _total(self, name: str, term: Symbol, totals: Symbol) -> None:
        plane = self._links.summed.index(name)
        self._xp.emit(f"tl.store({{0}}[0] + {plane} * {{0}}[1], {{1}}, site[3])", totals, term)


def _part(links: Links, name: str) -> list[str]:
    parts = _Parts(links)
    trace = parts._xp
    result = getattr(parts, name)(Symbol(trace, "first"), Symbol(trace, "second"))
    lines = [line.partition(" = ")[2] if "store(" in line else line for line in trace.lines]
    return [*lines, f"result = {0 if result is None else result!r}"]


@functools.cache
def compiled(links: Links) -> Any:
    # A kernel either folds the affine steps into coefficients, or sums their terms itself.
    late = set(chains.inputs_of(links.chain.after[links.affine :]))
    parts = [name for name in vars(_Parts) if not name.startswith("_")]
    if not set(links.summed) <= late:
        parts.remove("add_terms")
    body = []
    for name in parts:
        body += [f"if PART == {name!r}:", *(f"    {line}" for line in _part(links, name))]
    name = f"chain_{hashlib.sha256(repr(body).encode()).hexdigest()[:16]}"
    head = f"def {name}(PART: tl.constexpr, first, second, links, site, T: tl.constexpr):\n"
    lines, file = [head, *(f"    {line}\n" for line in (*body, "return result"))], f"<{name}>"
    # Triton reads a function's source, and finds it here.
    linecache.cache[file] = sum(map(len, lines)), None, lines, file
    scope = vars(precision) | vars(tiles)
    exec(compile("".join(lines), file, "exec"), scope)
    return triton.jit(scope[name])
