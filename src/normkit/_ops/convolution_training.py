"""Splits a convolution that trains into the problems of its three products, and of its norm."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from normkit._core import layout
from normkit._core.convolution import (
    AFTER,
    COEFFICIENTS,
    SOURCES,
    CoefficientsProblem,
    ConvolutionProblem,
    LayerKind,
)
from normkit._core.layout import Order, Shape
from normkit._core.slots import Specs
from normkit._ops.convolution import MOST_TERMS, Convolution, Transposed, operands_of
from normkit._ops.convolution_lowering import lower
from normkit._ops.convolution_maps import AsMap, as_map


class Training(NamedTuple):
    before: AsMap | None
    coefficients: CoefficientsProblem | None
    forward: ConvolutionProblem
    weight_gradient: ConvolutionProblem
    input_gradient: ConvolutionProblem | None
    """Its x is dy, and its result is the gradient of the joined sources. Some strides have none."""
    differentiates: bool
    """If this is true, `input_gradient` includes the backward pass of the map."""
    joined_order: Order
    """The joined sources and their gradient lie in this order."""


def lower_training(
    op: Convolution, arrays: Specs, strides: Mapping[str, Shape], order: Order
) -> Training:
    """The arguments are those of `lower`."""
    x, joined = arrays["x"], op.input_shape(arrays)
    last = channels_last_order(op, len(order))
    before = None if op.before is None else as_map(op.before)
    coefficients, operands = None, {}
    if before is not None:
        small = dict.fromkeys(COEFFICIENTS, x._replace(shape=joined[:2]))
        operands = {slot: {**arrays, **small}[name] for slot, name in before.names.items()}
        coefficients = _coefficients(lower(op, arrays, strides, order), op, arrays, before)
    replaced = operands_of(arrays, "")
    mapped = {name: each for name, each in arrays.items() if name not in replaced} | operands
    forward = replace(op, before=None if before is None else before.record, trains=False)

    is_one_source = SOURCES[1] not in arrays and not op.upsamples
    joined_order = last
    if is_one_source and not layout.is_dense(joined, strides["x"], last):
        joined_order = layout.memory_order(joined, strides["x"])
    # The scatter reads the map's input where it writes that input's gradient.
    differentiates = before is not None and is_one_source and joined_order == last
    input_gradient = None
    if (backward := _input_gradient(op, arrays)) is not None:
        dy = x._replace(shape=op.result_shape(arrays))
        given = {"x": dy, "weight": arrays["weight"]}
        if differentiates:
            backward = replace(backward, after=forward.before, differentiates=True)
            given |= {AFTER + slot: each for slot, each in operands.items()}
        dy_strides = {"x": layout.dense_strides(dy.shape, last)}
        input_gradient = lower(backward, given, dy_strides, joined_order)
    return Training(
        before=before,
        coefficients=coefficients,
        forward=lower(forward, mapped, strides, order),
        weight_gradient=lower(replace(forward, after=None, measures=False), mapped, strides, last),
        input_gradient=input_gradient,
        differentiates=differentiates,
        joined_order=joined_order,
    )


def channels_last_order(op: Convolution, rank: int) -> Order:
    return tuple(range(rank)) if op.kind is LayerKind.LINEAR else layout.channels_last_order(rank)


def _coefficients(
    whole: ConvolutionProblem, op: Convolution, arrays: Specs, before: AsMap
) -> CoefficientsProblem | None:
    steps = whole.before
    if steps.norm is None or op.before is None:
        return None
    samples, _, *sizes = op.input_shape(arrays)
    return CoefficientsProblem(
        samples=samples,
        source_channels=tuple(source.channels for source in whole.sources),
        positions=math.prod(sizes),
        norm=steps.norm,
        hoisted=before.hoisted,
        inputs=steps.operands,
        numbers=steps.numbers,
        updated=op.before.updated(arrays),
    )


def _input_gradient(op: Convolution, arrays: Specs) -> Convolution | None:
    """Returns the convolution that takes dy to the input's gradient, if the kernel has one."""
    weight, joined, y = arrays["weight"].shape, op.input_shape(arrays), op.result_shape(arrays)
    if math.prod(weight) > MOST_TERMS * joined[op.channel_axis]:
        return None
    lengths, once = weight[2:], ((1,) * len(op.stride),)
    if op.kind is LayerKind.TRANSPOSED:
        return Convolution(op.padding, op.stride, 1, once)
    if max(op.stride, default=1) == 1:
        reaches = [op.dilation * (length - 1) for length in lengths]
        padding = tuple((n - a, n - b) for n, (a, b) in zip(reaches, op.padding, strict=True))
        found = type(op)(padding, op.stride, op.dilation, once, is_flipped=True)
    else:
        if any(length % step for length, step in zip(lengths, op.stride, strict=True)):
            return None
        axes = zip(joined[2:], y[2:], lengths, op.stride, op.padding, strict=True)
        padding = tuple((a, (m - 1) * s + k - a - n) for n, m, k, s, (a, _) in axes)
        found = Transposed(padding, op.stride, 1, once)
    return found if all(min(pair) >= 0 for pair in padding) else None
