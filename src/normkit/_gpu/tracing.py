"""Runs a formula on symbols, which leave lines of Triton behind."""

from __future__ import annotations

import hashlib
import inspect
import linecache
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import triton
import triton.language as tl

from normkit._core.activations import by_formula
from normkit._core.primitives import power_by_formula


def _operator(template: str) -> Callable[..., Symbol]:
    return lambda self, *others: self.trace.emit(template, self, *others)


def _function(template: str) -> Callable[..., Symbol]:
    return lambda self, *arguments: self.emit(template, *arguments)


class Symbol:
    def __init__(self, trace: Trace, name: str) -> None:
        self.trace, self._name = trace, name

    def __repr__(self) -> str:
        return self._name

    __add__ = __radd__ = _operator("{} + {}")
    __mul__ = __rmul__ = _operator("{} * {}")
    __sub__, __rsub__ = _operator("{} - {}"), _operator("{1} - {0}")
    # In float32 a quotient is an estimate, but within two ulps over the whole range.
    __truediv__, __rtruediv__ = _operator("{} / {}"), _operator("{1} / {0}")
    __lt__, __le__ = _operator("{} < {}"), _operator("{} <= {}")
    __gt__, __ge__ = _operator("{} > {}"), _operator("{} >= {}")
    __and__, __or__, __invert__ = _operator("{} & {}"), _operator("{} | {}"), _operator("~{}")
    __neg__ = _operator("{} * -1.0")  # Triton's negation, 0 − x, loses the sign of a zero.
    __abs__, equals = _operator("tl.abs({})"), _operator("{} == {}")


class Trace:
    """The namespace in which a GPU evaluates expressions."""

    def __init__(self, dtype: str, zero: str = "0.0") -> None:
        """`zero` is code that gives 0.0 in a way that the compiler cannot foresee."""
        self.lines: list[str] = []
        self._dtype, self._zero = dtype, zero
        self._known: dict[str, Symbol] = {}

    def emit(self, template: str, *operands: Symbol | float) -> Symbol:
        text = template.format(*map(self.lifted, operands))
        if text not in self._known:
            self._known[text] = Symbol(self, f"v{len(self._known)}")
            self.lines.append(f"{self._known[text]} = {text}")
        return self._known[text]

    def lifted(self, value: Symbol | float) -> Symbol:
        """Returns a number as a symbol in the dtype of arithmetic, and a symbol as it is.

        Left to Triton, a number would be float32 in a comparison, and float64 if it is huge.
        """
        if isinstance(value, Symbol):
            return value
        text = repr(float(value)) if math.isfinite(value) else f"float('{value}')"
        return self.emit(f"tl.full((), {text}, tl.{self._dtype})")

    def number_like(self, model: Symbol, number: float) -> Symbol:
        return self.lifted(number)

    def constant(self, z: Symbol) -> Symbol:
        return z

    def activate(self, name: str, z: Symbol, *parameter: Symbol | float) -> Symbol:
        return by_formula(self, name, z, *parameter)

    def barrier(self, z: Symbol) -> Symbol:
        """Subtracts a hidden zero. A product is contracted with that, and not with a later sum."""
        return z - self.emit(self._zero)

    def fixed_power(self, z: Symbol, power: float) -> Symbol:
        return power_by_formula(self, z, power)

    where = _function("tl.where({}, {}, {})")
    maximum = _function("tl.maximum({}, {}, tl.PropagateNan.ALL)")
    minimum = _function("tl.minimum({}, {}, tl.PropagateNan.ALL)")
    # Triton takes these from the vendor's library, which reduces a large angle exactly.
    sin, cos = _function("tl.sin({})"), _function("tl.cos({})")
    erf, exp2 = _function("tl.erf({})"), _function("tl.exp2({})")
    with_sign_of = _function("(({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype)) * {1}")
    # This power is quick, and needs a base that is not negative.
    power = _function("tl.where({0} == 0, 0.0, tl.exp2(tl.log2({0}) * {1}.to({0}.dtype)))")
    # These are in `kernels/functions.py`.
    exp, log, tanh = _function("exp({})"), _function("log({})"), _function("tanh({}, T)")
    divide, multiply_add = _function("divided({}, {}, T)"), _function("{} * {} + {}")
    sqrt, pow = _function("root({}, T)"), _function("narrow(power({}, {}), T)")

    def at_least(self, z: Symbol, limit: Symbol | float) -> Symbol:
        return self.where(z < limit, limit, z)

    def at_most(self, z: Symbol, limit: Symbol | float) -> Symbol:
        return self.where(z > limit, limit, z)

    def rsqrt(self, z: Symbol) -> Symbol:
        return self.divide(1.0, self.sqrt(z))

    def sigmoid(self, z: Symbol) -> Symbol:
        return 1 / (1 + self.exp2(z * (-1 / math.log(2))))

    def normal_cdf(self, z: Symbol) -> Symbol:
        return 0.5 + 0.5 * self.erf(z * math.sqrt(0.5))

    def rounded(self, value: Symbol, dtype: str) -> Symbol:
        return self.emit(f"narrow({{}}.to(tl.float32).to(tl.{dtype}), T)", value)


def triton_function(
    label: str, parameters: Sequence[str], body: Sequence[str], scope: Mapping[str, object]
) -> Any:
    """Defines a Triton function from lines of source, which assign its `result`."""
    name = f"{label}_{hashlib.sha256(repr(body).encode()).hexdigest()[:16]}"
    head = f"def {name}({', '.join(parameters)}):\n"
    lines, file = [head, *(f"    {line}\n" for line in (*body, "return result"))], f"<{name}>"
    # Triton reads a function's source, and finds it here.
    linecache.cache[file] = sum(map(len, lines)), None, lines, file
    names: dict[str, Any] = dict(scope)
    exec(compile("".join(lines), file, "exec"), names)
    return triton.jit(names[name])


def traced(formula: Callable[..., object], **choices: Sequence[object]) -> Any:
    """Returns one of `_core`'s formulas as a Triton function of its required parameters.

    `xp` is left out. `choices` may name one parameter that is known when compiling, with all the
    values that it takes. The formula's own numbers must be exact in float32.
    """
    names = [n for n, p in inspect.signature(formula).parameters.items() if p.default is p.empty]

    def lines(**chosen: object) -> list[str]:
        xp = Trace("float32")
        given = {"xp": xp, **chosen}
        result = formula(*(given.get(name, Symbol(xp, name)) for name in names))
        return [*xp.lines, f"result = {result!r}"]

    body = [] if choices else lines()
    for name, values in choices.items():
        for value in values:
            body += [f"if {name} == {value!r}:", *(f"    {s}" for s in lines(**{name: value}))]
    parameters = [f"{n}: tl.constexpr" if n in choices else n for n in names if n != "xp"]
    return triton_function(formula.__name__, parameters, body, {"tl": tl, "__name__": __name__})
