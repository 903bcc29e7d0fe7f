"""Folds a frozen batch norm, or any affine steps by channel, into the weights before it.

A product is a convolution or a linear layer. Within a `Span` of nodes, its weights cannot change.
"""

import operator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from normkit import _ops
from normkit._core.activations import ACTIVATIONS
from normkit._core.layout import same_layout
from normkit.torch._graph import calls, elementwise, operations, recognize, report
from normkit.torch._graph.convolutions import arguments_of
from normkit.torch._graph.freeze.constants import Span
from normkit.torch._graph.values import (
    NAME,
    STRIDES,
    VALUE,
    dtype_of,
    fake_beside,
    has_known_sizes,
    is_float,
    needs_gradient,
    shape_of,
    sizes_of,
    strides_of,
    value,
    varying_axes,
)
from normkit.torch._kernels.packed import InPlace

# Nothing is folded if the largest new weight is below this, since smaller ones would lose digits.
_SMALLEST_WEIGHT = 2.0**-90


class Step(NamedTuple):
    """One affine step: `(y − mean) / sqrt(variance + eps) · times / over + plus − minus`.

    A field that is None is left out. Any other is a number or a node, and later that node's tensor.
    """

    mean: Any = None
    variance: Any = None
    eps: Any = None
    times: Any = None
    over: Any = None
    plus: Any = None
    minus: Any = None


_FIELDS = {"mul": "times", "div": "over", "add": "plus", "sub": "minus"}


def has_constant_weight(node: Node, span: Span) -> bool:
    """Returns whether the node is a convolution or a linear layer that may get new weights."""
    if operations.read(node).name not in operations.MATRIX_PRODUCTS or needs_gradient(node):
        return False
    given = arguments_of(node)
    weight, bias, groups = given["weight"], given["bias"], given.get("groups")
    if not (is_float(node) and has_known_sizes(node) and span.is_constant(weight)):
        return False
    if isinstance(groups, Node) or len(shape_of(weight)) < 2 or 0 in shape_of(weight):
        return False
    return bias is None or (span.is_constant(bias) and value(bias).ndim == 1)


def only_reader(node: Node) -> Node | None:
    """Returns the node's single reader, if it has one, not counting queries for its size."""
    readers = [user for user in node.users if operations.read(user).name != "size"]
    return readers[0] if len(readers) == 1 else None


def can_stand_for(product: Node, step: Node) -> bool:
    """Returns whether the step has the product's sizes and dtype, and needs no gradient."""
    if not has_known_sizes(step) or needs_gradient(step) or dtype_of(step) != dtype_of(product):
        return False
    return sizes_of(step) == sizes_of(product) and 0 not in shape_of(product)


def take_in(product: Node, step: Node, name: str) -> None:
    """Erases a step that the product now computes, and gives the product the step's readers."""
    product.meta |= {VALUE: value(step), STRIDES: strides_of(step)}
    report.note_frozen(product, name)
    step.replace_all_uses_with(product)
    product.graph.erase_node(step)


def fold(product: Node, span: Span) -> Node | None:
    """Folds the steps after the product. Under autocast, it also casts the weights once.

    Whether the folded weights fit their dtype shows only when they are computed. So if any step was
    taken in, the result is a constant node. Its value is None if they fit, and otherwise a function
    that applies the steps.
    """
    given, name = arguments_of(product), operations.read(product).name
    weight, bias, dtype = given["weight"], given["bias"], dtype_of(product)
    channel_axis = len(shape_of(product)) - len(shape_of(weight)) + 1
    steps: list[Step] = []
    folds = dtype != torch.float16  # In float16, most folded weights would lose digits.
    while folds and (node := only_reader(product)) is not None and node < span.end:
        if not can_stand_for(product, node):
            break
        if not same_layout(shape_of(node), strides_of(product), strides_of(node)):
            break
        if (step := _batch_norm(node, product, channel_axis, span)) is not None:
            _split_off_activation(node)
            take_in(product, node, "batch_norm")
        elif (step := _arithmetic(node, product, channel_axis, span)) is not None:
            take_in(product, node, operations.read(node).name)
        else:
            break
        steps.append(step)
    unfolded = None
    if steps:
        groups = given["groups"] if "transpose" in name else None
        folded = span.add(_folded, weight, bias, steps, dtype, groups)
        given["weight"], given["bias"], unfolded = (
            span.add(operator.getitem, folded, place) for place in range(3)
        )
    else:
        for key in "weight", "bias":
            if given[key] is not None and dtype_of(given[key]) != dtype:
                given[key] = span.add(_cast, given[key], dtype)
    fake = value(weight)
    if given["weight"] is not weight:
        given["weight"].meta[VALUE] = fake_beside(fake, shape_of(weight), strides_of(weight), dtype)
    if given["bias"] is not bias:
        count = shape_of(product)[channel_axis]
        given["bias"].meta[VALUE] = fake_beside(fake, (count,), (1,), dtype)
    product.args, product.kwargs = tuple(given.values()), {}
    return unfolded


def run_unfolded_after(product: Node, steps: Node) -> None:
    """Adds a node that applies the steps, in case they could not be folded into the weights."""
    with product.graph.inserting_after(product):
        node = product.graph.call_function(_run_unfolded, (product, steps))
    node.meta |= {NAME: "unfolded", VALUE: value(product), STRIDES: strides_of(product)}
    product.replace_all_uses_with(node, lambda user: user is not node)


def _run_unfolded(y: Tensor, steps: InPlace | None) -> Tensor:
    return y if steps is None else steps(y)


def _batch_norm(node: Node, product: Node, channel_axis: int, span: Span) -> Step | None:
    """Returns the node as a step, if it is a frozen batch norm over the product's channels."""
    if calls.is_call(node):
        call = calls.read(node)
    elif operations.read(node).name == "batch_norm":  # No kernel runs on its device.
        call = recognize.of_function(node)
    else:
        return None
    if call.operator is not _ops.BatchNorm or call.attributes["training"] is not False:
        return None
    if (others := _plain_tensors(call)) is None or call.channel_axes != (channel_axis,):
        return None
    if call.x is not product or not all(map(span.is_constant, others.values())):
        return None
    if not operations.is_settled(call.attributes["eps"]):
        return None
    return Step(
        mean=others["running_mean"],
        variance=others["running_var"],
        eps=operations.settled(call.attributes["eps"]),
        times=others.get("weight"),
        plus=others.get("bias"),
    )


def _plain_tensors(norm: calls.Call) -> dict[str, Node] | None:
    """Returns a norm's tensors by keyword, if only a weight, a bias and an activation follow it."""
    if norm.fusion is None or (affine := norm.plain_affine()) is None:
        return None
    last = norm.fusion.after
    before_activation = last.arguments[0] if last.primitive in ACTIVATIONS else last
    if before_activation != affine.result:
        return None
    running = {name: norm.tensors[name] for name in ("running_mean", "running_var")}
    return running | {keyword: norm.tensors[slot] for keyword, slot in affine.slots.items()}


def _split_off_activation(norm: Node) -> None:
    """Moves the activation of normkit's own batch norm, if it has one, into a new node."""
    call = calls.read(norm) if calls.is_call(norm) else None
    if call is None or call.fusion is None or call.fusion.after.primitive not in ACTIVATIONS:
        return
    row = ACTIVATIONS[call.fusion.after.primitive]
    with norm.graph.inserting_after(norm):
        function = getattr(F, row.function)
        activation = norm.graph.call_function(function, (norm, *call.numbers), dict(row.keywords))
    activation.meta |= {VALUE: value(norm), STRIDES: strides_of(norm)}
    norm.replace_all_uses_with(activation, lambda user: user is not activation)


def _arithmetic(node: Node, product: Node, channel_axis: int, span: Span) -> Step | None:
    """Returns the node as a step, if it applies a number or one constant for each channel."""
    name, arguments, _ = operations.read(node)
    if name not in _FIELDS or len(arguments) != 2 or not elementwise.is_elementwise(node):
        return None
    first, other = arguments["input"], arguments["other"]
    if name in ("mul", "add") and other is product:
        first, other = other, first
    if first is not product:
        return None
    if operations.is_settled(other):
        return Step(**{_FIELDS[name]: operations.settled(other)})
    if not span.is_constant(other):
        return None
    axes = varying_axes(shape_of(other), len(shape_of(node)))
    return Step(**{_FIELDS[name]: other}) if set(axes) <= {channel_axis} else None


def _apply(y: Tensor, steps: list[Step]) -> Tensor:
    """Applies the steps to a tensor whose last axis is the channels."""
    for given in steps:
        step = Step(*(each.flatten().to(y) if isinstance(each, Tensor) else each for each in given))
        if step.mean is not None:
            y = y - step.mean
        if step.variance is not None:
            y = y / (step.variance + step.eps).sqrt()
        if step.times is not None:
            y = y * step.times
        if step.over is not None:
            y = y / step.over
        if step.plus is not None:
            y = y + step.plus
        if step.minus is not None:
            y = y - step.minus
    return y


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, copy=True)


class _Folded(NamedTuple):
    weight: Tensor
    bias: Tensor
    unfolded: InPlace | None


def _folded(
    weight: Tensor, bias: Tensor | None, steps: list[Step], dtype: torch.dtype, groups: int | None
) -> _Folded:
    """Returns the weight and bias with the steps folded in, or with steps that are left to run.

    `groups` is given for a transposed convolution, whose weight has the result's channels on its
    second axis. The weight's strides stay, since they decide the layout of the result.
    """
    filters = weight[None] if groups is None else weight.unflatten(0, (groups, -1)).transpose(1, 2)
    zeros = weight.new_zeros(
        filters.shape[:2].numel(), dtype=torch.promote_types(dtype, torch.float)
    )
    own_bias = zeros if bias is None else zeros + bias
    scale = _apply(zeros + 1, [s._replace(mean=None, plus=None, minus=None) for s in steps])
    scaled = filters * scale.reshape(*filters.shape[:2], *[1] * (weight.ndim - 1))
    scaled = scaled[0] if groups is None else scaled.transpose(1, 2).flatten(0, 1)
    new_weight = torch.empty_like(weight, dtype=dtype).copy_(scaled)
    new_bias = _apply(own_bias, steps).to(dtype)
    if _SMALLEST_WEIGHT <= new_weight.abs().max() < torch.inf and new_bias.isfinite().all():
        return _Folded(new_weight, new_bias, None)
    # The copies let the model's own tensors be freed.
    kept = [Step(*(n.clone() if isinstance(n, Tensor) else n for n in step)) for step in steps]
    unfolded = partial(_apply_in_place, steps=kept, channel_axis=1 - weight.ndim)
    return _Folded(_cast(weight, dtype), own_bias.to(dtype), unfolded)


def _apply_in_place(y: Tensor, steps: list[Step], channel_axis: int) -> Tensor:
    rows = y.movedim(channel_axis, -1)
    rows.copy_(_apply(rows.to(torch.promote_types(y.dtype, torch.float)), steps))
    return y
