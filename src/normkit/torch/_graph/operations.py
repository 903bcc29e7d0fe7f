"""The canonical form of a node: one name for each operation, and its arguments by name.

A function, a method, an operator and their in-place forms all read alike. What these tables do not
list has no name, and so no pass rewrites it. Effects are not listed here: see `observation.py`.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from normkit.torch import _private
from normkit.torch._graph import observation
from normkit.torch._graph.values import CALL, NAME, is_float, is_number, is_plain, value

Arguments = dict[str, Any]


class Operation(NamedTuple):
    """A node's operation. The name is empty for one that the tables do not list."""

    name: str = ""
    arguments: Mapping[str, Any] = {}
    """Arguments that are None are left out, and so are all if no signature is known."""
    in_place: bool = False
    """This says whether the operation returns a tensor that it has written to."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _each(names: str, signature: Callable[..., None]) -> dict[str, Callable[..., None]]:
    return dict.fromkeys(names.split(), signature)


# Built-in functions and methods have no signature that `inspect` can read, so these stand in.
_SIGNATURES: dict[str, Callable[..., None]] = {
    **_each(
        "neg abs sqrt rsqrt square reciprocal exp exp2 log sin cos tanh sigmoid erf relu relu6 "
        "silu mish hardswish hardsigmoid logical_not invert",
        lambda input: None,
    ),
    **_each(
        "mul maximum minimum lt le gt ge eq ne logical_and logical_or and_ or_ expand_as",
        lambda input, other: None,
    ),
    **_each("add sub rsub", lambda input, other, *, alpha=None: None),
    **_each("sum mean", lambda input, dim=None, keepdim=False, *, dtype=None: None),
    **_each(
        "vector_norm linalg_norm",
        lambda input, p=2, dim=None, keepdim=False, *, dtype=None: None,
    ),
    "var": lambda input, dim=None, unbiased=True, keepdim=False, *, correction=None: None,
    "div": lambda input, other, *, rounding_mode=None: None,
    "pow": lambda input, exponent: None,
    "addcmul": lambda input, tensor1, tensor2, *, value=None: None,
    "clamp": lambda input, min=None, max=None: None,
    "clamp_min": lambda input, min: None,
    "clamp_max": lambda input, max: None,
    "hardtanh": lambda input, min_val=-1.0, max_val=1.0: None,
    "leaky_relu": lambda input, negative_slope=0.01: None,
    # `F.elu_` also takes `scale` and `input_scale`. A call with either does not fit, and is left.
    "elu": lambda input, alpha=1.0: None,
    "gelu": lambda input, approximate="none": None,
    "where": lambda condition, input, other: None,
    "masked_fill": lambda input, mask, value: None,
    "dropout": lambda input, p, train: None,
    "pad": lambda input, pad, mode="constant", value=None: None,
    "cat": lambda tensors, dim=0: None,
    "transpose": lambda input, dim0, dim1: None,
    "movedim": lambda input, source, destination: None,
    "group_norm": lambda input, num_groups, weight=None, bias=None, eps=1e-5, cudnn=True: None,
    "layer_norm": lambda input, normalized_shape, weight=None, bias=None, eps=1e-5, cudnn=1: None,
    "rms_norm": lambda input, normalized_shape, weight=None, eps=None: None,
    "batch_norm": (
        lambda input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn: None
    ),
    "instance_norm": (
        lambda input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn: None
    ),
    "renorm": lambda input, p, dim, maxnorm: None,
    "weight_norm": lambda input, g, dim=0: None,
}
_PARAMETER_SYNONYMS = {
    **dict.fromkeys(("self", "x", "v", "A"), "input"),
    **dict.fromkeys(("train", "use_input_stats"), "training"),
    **dict.fromkeys(("cudnn_enable", "cudnn_enabled"), "cudnn"),
    "axis": "dim",
    "keepdims": "keepdim",
    "ord": "p",
}
_SYNONYMS = {
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("float", "half", "bfloat16", "double", "type_as", "type"), "to"),
    **dict.fromkeys(("swapaxes", "swapdims"), "transpose"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **dict.fromkeys(("view", "view_as", "reshape_as", "flatten", "unflatten"), "reshape"),
    "subtract": "sub",
    "multiply": "mul",
    "negative": "neg",
    "absolute": "abs",
    "clip": "clamp",
    "moveaxis": "movedim",
}

MATRIX_PRODUCTS = _words(
    "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
)
POOLS = _words(
    "max_pool2d max_pool3d avg_pool2d avg_pool3d adaptive_avg_pool2d adaptive_avg_pool3d"
)
QUERIES = _words("size dim numel item")
"""These give numbers, as arithmetic on sizes does, which is called "number"."""
_WITHOUT_SIGNATURE = _words(
    "to contiguous reshape permute expand norm std normalize local_response_norm interpolate "
    "pixel_shuffle softplus prelu"
)
_POWERS = {2: "square", 3: "cube", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal", -2: "rsquare"}

_NAMES = {*_SIGNATURES, *_SYNONYMS, *_WITHOUT_SIGNATURE, *MATRIX_PRODUCTS, *POOLS, *QUERIES}
_FUNCTIONS: dict[object, str] = {
    **{
        getattr(home, name + mark): name
        for home in (torch, F, operator)
        for name in _NAMES
        for mark in ("", "_")
        if inspect.isroutine(getattr(home, name + mark, None))
    },
    **{
        getattr(operator, f"i{name.rstrip('_')}"): name
        for name in _words("add sub mul truediv pow and_ or_")
    },
    torch.special.expit: "sigmoid",
    torch.linalg.vector_norm: "vector_norm",
    torch.linalg.norm: "linalg_norm",
    _private.fused_weight_norm: "weight_norm",
    _private.captured_pad: "pad",
}
_CACHED = "normkit_operation"


def read(argument: object) -> Operation:
    """Returns the node's operation, which is cached until its arguments are replaced."""
    if not isinstance(argument, Node) or argument.op not in ("call_function", "call_method"):
        return Operation()
    args, kwargs, found = argument.meta.get(_CACHED, (None, None, None))
    if found is None or args is not argument.args or kwargs is not argument.kwargs:
        found = _read(argument)
        argument.meta[_CACHED] = argument.args, argument.kwargs, found
    return found


def spelled_name(node: Node) -> str:
    """Returns the name of the function or method as the program wrote it."""
    return str(getattr(node.target, "__name__", node.target))


def _read(node: Node) -> Operation:
    sources = node.all_input_nodes
    if CALL in node.meta:
        return Operation("fused")
    if NAME in node.meta:
        return Operation(node.meta[NAME])
    is_of_a_call = node.target is operator.getitem and bool(sources) and CALL in sources[0].meta
    if is_of_a_call and isinstance(value(sources[0]), tuple):
        return Operation("result")
    if _is_arithmetic_on_sizes(node):
        return Operation("number")
    is_method = node.op == "call_method"
    name = str(node.target).removesuffix("_") if is_method else _FUNCTIONS.get(node.target, "")
    if name in QUERIES and all(is_plain(value(n)) or is_number(n) for n in sources):
        return Operation(name)
    if (effects := observation.effects_of(node)) is None:
        return Operation()
    in_place = any(target in effects.aliases for target in effects.writes)
    if name not in _NAMES or node.kwargs.get("out") is not None:
        return Operation(in_place=in_place)
    name = _SYNONYMS.get(name, name)
    if (arguments := _bind(node, name)) is None or "out" in arguments:
        return Operation(in_place=in_place)
    arguments.pop("inplace", None)
    if name in _RULES:
        name, arguments = _RULES[name](name, arguments)
    return Operation(name, arguments, in_place)


def _is_arithmetic_on_sizes(node: Node) -> bool:
    home = getattr(node.target, "__module__", None)
    is_pythons = home in (operator.add.__module__, "math")
    is_arithmetic = is_pythons or spelled_name(node).startswith("sym_")
    return is_arithmetic and all(
        is_number(each) or isinstance(value(each), torch.Size | torch.SymBool)
        for each in node.all_input_nodes
    )


@functools.cache
def _signature(function: Callable[..., object]) -> inspect.Signature:
    """Returns the function's signature, with the canonical name for each parameter."""
    own = inspect.signature(function)
    renamed = [p.replace(name=_PARAMETER_SYNONYMS.get(n, n)) for n, p in own.parameters.items()]
    return own.replace(parameters=renamed)


def _bind(node: Node, name: str) -> Arguments | None:
    """Returns the node's arguments by name, or None if they do not fit its signature."""
    args = node.args
    kwargs = {_PARAMETER_SYNONYMS.get(k, k): v for k, v in node.kwargs.items() if k != "out"}
    if name in ("to", "expand", "reshape", "permute"):
        return _bind_loosely(node, name)
    if name == "where" and node.op == "call_method":
        kwargs |= dict(zip(("input", "condition", "other"), args, strict=False))
        args = ()
    function: Any = node.target
    if node.op == "call_method":
        function = Tensor.norm if name == "norm" else None
    if not inspect.isfunction(function) and (function := _SIGNATURES.get(name)) is None:
        return {}
    try:
        bound = _signature(function).bind(*args, **kwargs)
    except TypeError:
        return None
    bound.apply_defaults()
    return {key: given for key, given in bound.arguments.items() if given is not None}


def _bind_loosely(node: Node, name: str) -> Arguments:
    """Binds an operation that has many overloads, by looking at what its result has become."""
    source, *rest = (*node.args, *node.kwargs.values())
    if not node.args or not is_plain(value(source)) or not is_plain(value(node)):
        return {}
    if name == "permute":
        return {"input": source, "dims": rest[0] if isinstance(rest[0], tuple | list) else rest}
    if name == "to":
        sets_layout = any(isinstance(each, torch.memory_format) for each in rest)
        is_cast = not sets_layout and value(source).device == value(node).device
        return {"input": source} if is_cast else {}
    return {"input": source} if value(source).dtype == value(node).dtype else {}


def settled(argument: object) -> Any:
    """Returns a number that is the same in every call, and any other argument as it is.

    A symbol counts only if Dynamo has fixed it already. To fix another would add a guard, and the
    function would be captured again for each value.
    """
    if isinstance(argument, tuple | list):
        return tuple(map(settled, argument))
    found = value(argument)
    if isinstance(found, torch.SymInt | torch.SymFloat) and found.node.expr.is_number:
        return found.node.hint
    return found if type(found) in (int, float) else argument


def is_settled(argument: object) -> bool:
    return type(settled(argument)) in (int, float)


def axes_of(dim: object, rank: int) -> tuple[int, ...] | None:
    """Returns the axes of `dim`, rising and from zero, or None unless they are fixed integers."""
    given = settled(dim if isinstance(dim, tuple | list) else [dim])
    if rank == 0 or not given or any(type(axis) is not int for axis in given):
        return None
    return tuple(sorted(axis % rank for axis in given))


# Each rule takes a name and arguments, and returns the one spelling of what they compute.


def _power(name: str, given: Arguments) -> tuple[str, Arguments]:
    exponent = settled(given["exponent"])
    if type(exponent) in (int, float) and exponent in _POWERS:
        return _POWERS[exponent], {"input": given["input"]}
    return name, given


def _product(name: str, given: Arguments) -> tuple[str, Arguments]:
    is_square = given["input"] is given["other"]
    return ("square", {"input": given["input"]}) if is_square else (name, given)


def _quotient(name: str, given: Arguments) -> tuple[str, Arguments]:
    if len(given) == 2 and type(given["input"]) in (int, float) and given["input"] == 1:
        return "reciprocal", {"input": given["other"]}
    return name, given


def _gelu(name: str, given: Arguments) -> tuple[str, Arguments]:
    return "gelu_tanh" if given["approximate"] == "tanh" else name, {"input": given["input"]}


def _hardtanh(name: str, given: Arguments) -> tuple[str, Arguments]:
    is_relu6 = settled(given["min_val"]) == 0 and settled(given["max_val"]) == 6
    return ("relu6", {"input": given["input"]}) if is_relu6 else (name, given)


def _reduction(name: str, given: Arguments) -> tuple[str, Arguments]:
    """Makes `dim` a tuple. Only a sum, a mean, a 2-norm and a biased variance keep arguments."""
    canonical = "norm" if name.endswith("norm") else name
    x = given["input"]
    axes = axes_of(given.get("dim"), value(x).ndim) if is_float(x) else None
    if axes is None or "dtype" in given:
        return canonical, {}
    if canonical == "norm" and settled(given.get("p", 2)) not in (2, "fro"):
        return canonical, {}
    if name == "linalg_norm" and len(axes) > 1:
        return canonical, {}
    if name == "var" and settled(given.get("correction", given["unbiased"])) != 0:
        return canonical, {}
    return canonical, {"input": x, "dim": axes, "keepdim": given["keepdim"]}


def _permutation(name: str, given: Arguments) -> tuple[str, Arguments]:
    """Writes `transpose` and `movedim` as `permute`, whose `dims` lists the input's axes."""
    if not given:
        return "permute", {}
    x, *numbers = given.values()
    numbers, rank = settled(numbers[0] if name == "permute" else numbers), value(x).ndim
    if rank == 0 or any(type(number) is not int for number in numbers):
        return "permute", {}
    axes, dims = [number % rank for number in numbers], list(range(rank))
    if name == "permute":
        dims = axes
    elif name == "transpose":
        dims[axes[0]], dims[axes[1]] = axes[1], axes[0]
    else:
        dims.insert(axes[1], dims.pop(axes[0]))
    return "permute", {"input": x, "dims": tuple(dims)}


_RULES: dict[str, Callable[[str, Arguments], tuple[str, Arguments]]] = {
    "pow": _power,
    "mul": _product,
    "div": _quotient,
    "gelu": _gelu,
    "hardtanh": _hardtanh,
    "expand_as": lambda name, given: ("expand", {"input": given["input"]}),
    **dict.fromkeys(("clamp_min", "clamp_max"), lambda name, given: ("clamp", given)),
    **dict.fromkeys(("sum", "mean", "var", "norm", "vector_norm", "linalg_norm"), _reduction),
    **dict.fromkeys(("permute", "transpose", "movedim"), _permutation),
}


def widened(argument: object) -> Node | None:
    """Returns the input if the node casts it from 16 bits to float32, which changes no value."""
    operation = read(argument)
    source = operation.arguments.get("input")
    if operation.name != "to" or not isinstance(source, Node) or not is_float(source):
        return None
    is_widening = value(source).itemsize == 2 and value(argument).dtype == torch.float32
    return source if is_widening else None
