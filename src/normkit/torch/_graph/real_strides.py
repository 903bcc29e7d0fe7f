"""Asks a real operator for its result's strides, by running it once on zeros.

A fake tensor can be trusted while all inputs are planar. Otherwise it errs for some CPU operators,
such as group norm, `2 ** x` and the 3-D paddings. Which those are changes between releases.
A fake view may also give an axis of size 1 another stride, from which later operators would take
another layout.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from normkit._core import layout
from normkit._core.layout import Shape
from normkit.torch._graph import effects, observation, operations
from normkit.torch._graph.values import (
    TensorSpec,
    dtype_of,
    has_known_sizes,
    hint,
    is_number,
    shape_of,
    value,
)

_CPU = torch.device("cpu")


class RealStrides:
    """The answers for one graph, which are remembered since a model repeats its layers.

    `strides_of` gives the real strides of a node's inputs.
    """

    def __init__(self, strides_of: Callable[[Node], Shape]) -> None:
        self._strides_of = strides_of
        self._known: dict[object, Shape | None] = {}

    def of(self, node: Node) -> Shape | None:
        """Returns None where the fake tensor is trusted, or the operator cannot be asked."""
        if not self._is_in_doubt(node):
            return None
        arguments = map_arg((node.args, node.kwargs), self._form)
        key = node.target, repr(arguments), dtype_of(node)
        if key not in self._known:
            self._known[key] = _run(node, arguments)
        return self._known[key]

    def _is_in_doubt(self, node: Node) -> bool:
        tensors = [source for source in node.all_input_nodes if not is_number(source)]
        if not all(map(has_known_sizes, (node, *tensors))):
            return False
        # Weight norm has the same strides on every device, so the CPU answers for all.
        name = operations.read(node).name
        if name != "weight_norm" and not all(value(each).is_cpu for each in (node, *tensors)):
            return False
        forms = [(shape_of(each), self._strides_of(each)) for each in tensors]
        if all(_is_planar(*form) for form in forms):
            return False
        # This leaves out the products of attention, which are slow and always contiguous.
        if not name and not any(_is_channels_last(*form) for form in forms):
            return False
        if name == "reshape" and 1 in shape_of(node) and all(_is_dense(*form) for form in forms):
            return True
        seen = observation.effects_of(node)
        return seen is not None and not seen.draws and effects.is_fresh(node)

    def _form(self, source: Node) -> Any:
        if is_number(source):
            return hint(source)
        return TensorSpec(shape_of(source), self._strides_of(source), dtype_of(source), _CPU)


def _is_planar(shape: Shape, strides: Shape) -> bool:
    """Returns whether the strides fall from axis to axis, as in any slice of a planar tensor."""
    if len(shape) in (4, 5) and strides[1] == strides[-1] and max(shape[2:]) > 1:
        return False  # PyTorch takes such a column of one channel for channels-last.
    moving = [stride for stride in strides if stride != 0]
    return moving == sorted(moving, reverse=True)


def _is_dense(shape: Shape, strides: Shape) -> bool:
    return layout.is_dense(shape, strides, layout.memory_order(shape, strides))


def _is_channels_last(shape: Shape, strides: Shape) -> bool:
    return len(shape) in (4, 5) and layout.memory_order(shape, strides)[-1] == 1


def _zeros(form: TensorSpec) -> Tensor:
    """Returns zeros whose gaps are narrowed to one element, since a slice may span a huge array.

    PyTorch tells a layout by whether each stride is below, at or above the extent of the faster
    axes. The narrowed strides keep those relations.
    """
    shape, strides = form.shape, form.strides
    narrowed: dict[int, int] = {}
    extent = narrowed_extent = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        gap = max(-1, min(stride - extent, 1))
        step = narrowed.setdefault(stride, min(stride, narrowed_extent + gap))
        extent, narrowed_extent = max(extent, size * stride), max(narrowed_extent, size * step)
    steps = [narrowed[stride] for stride in strides]
    span = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, steps, strict=True))
    return torch.zeros(span, dtype=form.dtype, device=form.device).as_strided(shape, steps)


def _run(node: Node, arguments: Any) -> Shape | None:
    args, kwargs = map_aggregate(arguments, lambda a: _zeros(a) if isinstance(a, TensorSpec) else a)
    # The graph may have switched autocast on, and a convolution's kernel depends on the dtype.
    is_narrow = dtype_of(node) in (torch.bfloat16, torch.float16)
    autocast = torch.autocast("cpu", dtype_of(node) if is_narrow else None, enabled=is_narrow)
    try:
        with warnings.catch_warnings(action="ignore"), autocast:
            result: Tensor = observation.function_of(node)(*args, **kwargs)
    except Exception:  # Zeros are no valid input for every operator.
        return None
    return result.stride() if tuple(result.shape) == shape_of(node) else None
