"""Respells the ATen calls of an exported graph as the functions and methods that passes read.

A row computes just what its operator does, so its node keeps its fake tensor. An operator without
a row stays, and `observation.py` finds its effects like those of any other node.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from normkit.torch import _private
from normkit.torch._graph import effects, operations, report
from normkit.torch._graph.values import VALUE, is_float, is_plain, tensors_in, value

Target = Callable[..., Any] | str
"""A target is a function, or the name of a method."""


class _Spelling(NamedTuple):
    target: Target
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


Row = Callable[..., _Spelling | None]
"""A row takes the operator's arguments. For some it may give None, or raise `TypeError`."""


def _call(target: Target, /, *args: Any, **kwargs: Any) -> _Spelling:
    return _Spelling(target, args, kwargs)


def _alike(home: object, overloads: str) -> dict[str, Row]:
    """Returns rows for functions, or with no home for methods, that are named and called alike."""
    names = {each: each.partition(".")[0] for each in overloads.split()}
    return {
        each: partial(_call, name if home is None else getattr(home, name))
        for each, name in names.items()
    }


def _methods(overloads: str) -> dict[str, Row]:
    """Returns rows for these methods, and for their forms that work in place."""
    parts = [each.partition(".") for each in overloads.split()]
    return _alike(None, " ".join(f"{a}{mark}{b}{c}" for a, b, c in parts for mark in ("", "_")))


def _with_alpha(target: Target) -> Row:
    """ATen takes `alpha` by position after a number, and Python only by name."""
    return lambda x, other, alpha=None: _call(
        target, x, other, **({} if alpha is None else {"alpha": alpha})
    )


def _cast(x: Node, dtype: Any = None, layout: Any = None, **others: Any) -> _Spelling | None:
    if layout not in (None, torch.strided) or not others.keys() <= {"device", "copy"}:
        return None
    return _call("to", x, dtype=dtype, **others)


def _nearest(mode: str) -> Row:
    return lambda x, size, factors: _call(F.interpolate, x, size, factors, mode)


def _smooth(mode: str) -> Row:
    return lambda x, size, aligns, factors: _call(F.interpolate, x, size, factors, mode, aligns)


_ROWS: dict[str, Row] = {
    **_methods(
        "neg abs sqrt rsqrt square reciprocal exp exp2 log sin cos tanh sigmoid erf relu "
        "logical_not logical_and logical_or add.Tensor sub.Tensor mul.Tensor mul.Scalar div.Tensor "
        "div.Scalar pow.Scalar addcmul clamp clamp_min clamp_max masked_fill.Scalar "
        "masked_fill.Tensor renorm"
    ),
    # The first argument of these may be a number, which has no methods.
    **_alike(torch, "add.Tensor sub.Tensor mul.Tensor div.Tensor pow.Scalar"),
    **_alike(
        torch,
        "pow.Tensor_Scalar pow.Tensor_Tensor maximum minimum lt.Scalar lt.Tensor le.Scalar "
        "le.Tensor gt.Scalar gt.Tensor ge.Scalar ge.Tensor eq.Scalar eq.Tensor ne.Scalar ne.Tensor "
        "where.self where.Scalar where.ScalarSelf where.ScalarOther rsub.Tensor prelu dropout cat "
        "concat concatenate sum sum.dim_IntList mean mean.dim var.dim var.correction std.dim "
        "std.correction group_norm layer_norm rms_norm batch_norm instance_norm max_pool2d "
        "max_pool3d",
    ),
    **_alike(
        F,
        "linear conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding "
        "conv_transpose1d conv_transpose2d.input conv_transpose3d.input avg_pool2d avg_pool3d "
        "adaptive_avg_pool2d adaptive_avg_pool3d pixel_shuffle relu6 silu mish gelu hardswish "
        "hardsigmoid hardtanh hardtanh_ leaky_relu leaky_relu_ elu_ softplus",
    ),
    **_alike(
        None,
        "view view_as reshape reshape_as flatten.using_ints unflatten.int permute transpose.int "
        "swapaxes movedim.int expand expand_as contiguous type_as",
    ),
    **{
        f"{name}_": partial(_call, getattr(F, name), inplace=True)
        for name in ("relu6", "silu", "mish", "hardswish", "hardsigmoid")
    },
    **{f"{name}.Scalar": _with_alpha(getattr(torch, name)) for name in ("add", "sub", "rsub")},
    **{f"upsample_nearest{rank}d.vec": _nearest("nearest") for rank in (1, 2, 3)},
    **{f"{_private.ATEN_NEAREST_EXACT}{n}d.vec": _nearest("nearest-exact") for n in (1, 2, 3)},
    **{
        f"upsample_{mode}{rank}d.vec": _smooth(mode)
        for mode, rank in [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)]
    },
    "__and__.Tensor": partial(_call, operator.and_),
    "__or__.Tensor": partial(_call, operator.or_),
    "bitwise_not": partial(_call, operator.invert),
    "elu": lambda x, alpha=1.0: _call(F.elu, x, alpha),
    "pad": partial(_call, _private.captured_pad),
    "linalg_vector_norm": partial(_call, torch.linalg.vector_norm),
    _private.ATEN_WEIGHT_NORM: lambda v, g, dim=0: _call(_private.fused_weight_norm, v, g, dim),
    "to.dtype": lambda x, dtype: _cast(x, dtype),
    "to.device": lambda x, device, dtype: _cast(x, dtype, device=device),
    "to.dtype_layout": _cast,
    "copy_": lambda x, source: _call("copy_", x, source),
    "sym_size.int": partial(_call, "size"),
    "sym_numel": partial(_call, "numel"),
}


def _convolution(x: Node, weight: Node, bias: Node | None, *geometry: Any) -> _Spelling:
    stride, padding, dilation, is_transposed, output_padding, groups = geometry
    rank = value(weight).ndim - 2
    if is_transposed:
        function = getattr(F, f"conv_transpose{rank}d")
        return _call(function, x, weight, bias, stride, padding, output_padding, groups, dilation)
    return _call(getattr(F, f"conv{rank}d"), x, weight, bias, stride, padding, dilation, groups)


def _linear(bias: Node | None, x: Node, transposed: Node) -> _Spelling | None:
    given = operations.read(transposed).arguments
    has_usual_bias = bias is None or value(bias).ndim == 1
    if given.get("dims") != (1, 0) or not has_usual_bias:
        return None
    return _call(F.linear, x, given["input"], bias)


def _pad(x: Node, amounts: Any, fill: Any = 0) -> _Spelling | None:
    """The function takes its value as a float, which cannot hold every integer."""
    return _call(_private.captured_pad, x, amounts, value=fill) if is_float(x) else None


_CORE_ROWS: dict[str, Row] = {
    "convolution": _convolution,
    "addmm": _linear,
    "mm": partial(_linear, None),
    "native_layer_norm": partial(_call, torch.layer_norm),
    "native_group_norm": lambda x, weight, bias, samples, channels, positions, groups, eps: _call(
        torch.group_norm, x, groups, weight, bias, eps
    ),
    _private.ATEN_FROZEN_BATCH_NORM: lambda x, weight, bias, mean, var, momentum, eps: _call(
        torch.batch_norm, x, weight, bias, mean, var, False, momentum, eps, False
    ),
    "max_pool2d_with_indices": partial(_call, torch.max_pool2d),
    "max_pool3d_with_indices": partial(_call, torch.max_pool3d),
    "constant_pad_nd": _pad,
    _private.ATEN_CAST: partial(_cast, copy=True),
}
"""These undo `run_decompositions()`. Where an operator has several results, a row gives the first.

Autocast has other rules for the operators than for the functions, so the rows hold only without it.
"""
_DECOMPOSED = "it has been decomposed; export the model without run_decompositions()"
_LOCAL = "local_response_norm"
_IN_STEPS = "export has written it as its single steps; use torch.compile on the model"
_LITERAL = "lift_fresh_copy"
"""`torch.tensor` is exported as this and a needless `detach_`, which would stop every pass."""


def respell(graph: Graph) -> None:
    may_autocast = _private.may_autocast() or any(
        "autocast" in operations.spelled_name(node) for node in graph.nodes
    )
    rows = _ROWS if may_autocast else _ROWS | _CORE_ROWS
    for node in graph.nodes:
        name = _name_of(node)
        if name == _private.ATEN_ASSERT_FORM and _asserts_no_sizes(*node.args, **node.kwargs):
            graph.erase_node(node)  # It has held for the fake tensor, and so holds in every call.
        elif name == "detach_" and _name_of(literal := node.all_input_nodes[0]) == _LITERAL:
            node.replace_all_uses_with(literal)
            graph.erase_node(node)
        elif (spelling := _spelling_of(node, rows.get(name))) is not None:
            _rewrite(node, spelling)
        elif "native" in name and "norm" in name:
            report.note_own(node, name.partition(".")[0].strip("_"), _DECOMPOSED)
        if name == "div.Tensor" and _LOCAL in str(node.meta.get("torch_fn")):
            report.note_own(node, _LOCAL, _IN_STEPS)


def _name_of(node: Node) -> str:
    """Returns the name of the ATen operator with its overload, or nothing for any other node."""
    home, _, name = str(node.target).partition(".")
    is_overload = node.op == "call_function" and home == "aten" and "." in name
    return name.removesuffix(".default") if is_overload else ""


def _asserts_no_sizes(a: object, size: Any = None, stride: Any = None, *_: Any, **__: Any) -> bool:
    return size is None and stride is None


def _spelling_of(node: Node, row: Row | None) -> _Spelling | None:
    if row is None or not all(map(is_plain, tensors_in(list(map(value, node.all_input_nodes))))):
        return None  # A subclass could tell a function from its operator.
    has_several = isinstance(value(node), tuple | list)
    if has_several and any(user.args != (node, 0) for user in _readers(node)):
        return None
    try:
        return row(*node.args, **node.kwargs)
    except TypeError:
        return None


def _readers(node: Node) -> list[Node]:
    """Returns the node's users, apart from those that pick a result which nothing reads."""
    return [user for user in node.users if user.users or user.target is not operator.getitem]


def _rewrite(node: Node, spelling: _Spelling) -> None:
    sources = node.all_input_nodes
    node.op = "call_method" if isinstance(spelling.target, str) else "call_function"
    node.target, node.args, node.kwargs = spelling
    if isinstance(value(node), tuple | list):
        node.meta[VALUE] = value(node)[0]
        for result in list(node.users):
            result.replace_all_uses_with(node)
            node.graph.erase_node(result)
    _erase_unused(sources)


def _erase_unused(nodes: list[Node]) -> None:
    """Erases the sizes and transposes that a row has dropped, which would count as readers."""
    waiting = set(nodes)
    while waiting:
        waiting.remove(node := max(waiting))
        if not node.users and (effects.is_query(node) or operations.read(node).name == "permute"):
            waiting.update(node.all_input_nodes)
            node.graph.erase_node(node)
