"""Reads a node in one spelling, whether it was a function, a method, an operator or in place."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

_SYNONYMS = {
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("float", "half", "bfloat16", "double", "type_as", "type"), "to"),
    **dict.fromkeys(("vector_norm", "linalg_vector_norm", "linalg_norm"), "norm"),
    **dict.fromkeys(("clip", "clamp_min"), "clamp"),
    **dict.fromkeys(("moveaxis",), "movedim"),
    **dict.fromkeys(("swapaxes", "swapdims"), "transpose"),
    "subtract": "sub",
    "multiply": "mul",
    "special_expit": "sigmoid",
}
_IN_PLACE_OPERATORS = {
    getattr(operator, f"i{name}"): name
    for name in "add sub mul truediv floordiv pow mod matmul and or xor lshift rshift".split()  # noqa: SIM905
}
_ALIASES = {"x": "input", "axis": "dim", "keepdims": "keepdim", "ord": "p"}


class Call(NamedTuple):
    """`name` is empty for anything but a call of PyTorch's or of Python's operators."""

    name: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}  # noqa: RUF012
    in_place: bool = False

    def bind(self, *required: str, **optional: Any) -> dict[str, Any] | None:
        """The arguments by name, or None if they do not fit."""
        names = [*required, *optional]
        keywords = {
            _ALIASES.get(k, k): v for k, v in self.kwargs.items() if k in names or v is not None
        }
        bound = optional | dict(zip(names, self.args, strict=False)) | keywords
        return bound if len(self.args) <= len(names) and set(bound) == set(names) else None


def read(node: Any) -> Call:
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return Call("")
    target, kwargs = node.target, dict(node.kwargs)
    if node.op == "call_function":
        home = getattr(target, "__module__", None) or ""
        is_pytorchs = (
            home.partition(".")[0] == "torch" and "ops" not in home and "_dynamo" not in home
        )
        if not is_pytorchs and home not in ("_operator", "builtins", "math"):
            return Call("")
    name = _IN_PLACE_OPERATORS.get(target) or str(getattr(target, "__name__", target))
    is_marked = (
        name.endswith("_")
        and not name.endswith("__")
        and name not in ("and_", "or_", "not_", "is_")
    )
    in_place = is_marked or target in _IN_PLACE_OPERATORS or name in ("setitem", "__setitem__")
    in_place = in_place or name.startswith("__i") or bool(kwargs.pop("inplace", False))
    args = node.args
    code = getattr(target, "__code__", None)
    if code and "inplace" in code.co_varnames[: len(args)]:  # a function of `nn.functional`
        place = code.co_varnames.index("inplace")
        args, in_place = args[:place], in_place or bool(args[place])
    name = name.removesuffix("_") if is_marked else name
    return Call(_SYNONYMS.get(name, name), args, kwargs, in_place)


def value(node: Any) -> Any:
    """What Dynamo saw there: a fake tensor, a symbol or a constant."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def tensor(node: Any) -> Any:
    """Its fake tensor, if that is a dense one of floats. Otherwise None."""
    found = value(node)
    is_plain = type(found).__name__ == "FakeTensor" and found.layout == torch.strided
    return found if is_plain and found.is_floating_point() and not found.is_nested else None


def is_number(node: Any) -> bool:
    return type(value(node)) in (int, float, torch.SymInt, torch.SymFloat)


def hint(number: Any) -> Any:
    """A symbol's value in this call, without a guard on it. Anything else stays as it is."""
    if isinstance(number, tuple | list):
        return tuple(map(hint, number))
    number = value(number)
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat) else number


def sizes(x: Tensor) -> tuple[Any, ...]:
    """Comparable without a guard: two symbols are equal only if they always will be."""
    return tuple(size if isinstance(size, int) else _expression(size) for size in x.shape)


def _expression(size: Any) -> Any:
    expression = size.node.expr
    return int(expression) if expression.is_number else expression


def operands(node: Any, name: str) -> tuple[Any, Any] | None:
    """Of a plain binary operation."""
    call = read(node)
    return call.args if call.name == name and len(call.args) == 2 and not call.kwargs else None  # type: ignore[return-value]


def either_way(node: Any, name: str) -> list[tuple[Any, Any]]:
    """The operands of a commutative operation, in both orders."""
    pair = operands(node, name)
    return [pair, (pair[1], pair[0])] if pair else []


def operand(node: Any, name: str) -> Any:
    """Of a plain unary operation, or None."""
    call = read(node)
    return call.args[0] if call.name == name and len(call.args) == 1 and not call.kwargs else None


def cast_source(node: Any) -> Any:
    """What the node converts to a float dtype, if it changes nothing else. Otherwise None."""
    call = read(node)
    if call.name != "to" or "memory_format" in call.kwargs or not call.args:
        return None
    before, after = tensor(call.args[0]), tensor(node)
    is_cast = before is not None and after is not None and before.device == after.device
    return (
        call.args[0]
        if is_cast and not any(isinstance(a, torch.memory_format) for a in call.args)
        else None
    )


def unwidened(node: Any) -> Any:
    """Without the casts that change no value and lead no further than float32."""
    while (source := cast_source(node)) is not None:
        before, after = tensor(source).dtype, tensor(node).dtype
        if before != after and not (before.itemsize == 2 and after == torch.float32):
            break
        node = source
    return node


def permutation(node: Any) -> tuple[int, ...] | None:
    """The axes of its input that it lists."""
    call = read(node)
    if call.name not in ("permute", "transpose", "movedim") or (x := tensor(node)) is None:
        return None
    rest = (*call.args[1:], *call.kwargs.values())
    numbers = rest[0] if len(rest) == 1 and isinstance(rest[0], tuple | list) else rest
    if not x.ndim or not all(type(number) is int for number in numbers) or len(call.kwargs) > 1:
        return None
    axes, order = [number % x.ndim for number in numbers], list(range(x.ndim))
    if call.name == "permute":
        return tuple(axes)
    if call.name == "transpose":
        order[axes[0]], order[axes[1]] = order[axes[1]], order[axes[0]]
    else:
        order.insert(axes[1], order.pop(axes[0]))
    return tuple(order)
