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
from normkit._core.slots import SAMPLE_CHANNELS, ArraySpec, Specs
from normkit._ops.convolution import MOST_TERMS, Convolution, Transposed, operands_of
from normkit._ops.convolution_lowering import lower
from normkit._ops.convolution_maps import AsMap, as_map


class SourceGradient(NamedTuple):
    """Each source gets its gradient from a product of its own, with its share of the weight."""

    name: str
    first_channel: int
    channels: int
    upsampling: Shape
    order: Order
    product: ConvolutionProblem | None
    """Its x is dy, and its result has the upsampled size. Some strides and paddings have none."""
    differentiates: bool
    """If this is true, the product includes the backward pass of the map."""


class Training(NamedTuple):
    before: AsMap | None
    coefficients: CoefficientsProblem | None
    forward: ConvolutionProblem
    weight_gradient: ConvolutionProblem
    sources: tuple[SourceGradient, ...]


def lower_training(
    op: Convolution, arrays: Specs, strides: Mapping[str, Shape], order: Order
) -> Training:
    """The arguments are those of `lower`."""
    last = op.channels_last(len(order))
    before, coefficients, operands = None, None, {}
    if op.before is not None:
        before = as_map(op.before)
        small = dict.fromkeys(COEFFICIENTS, arrays["x"]._replace(shape=op.input_shape(arrays)[:2]))
        operands = {slot: {**arrays, **small}[name] for slot, name in before.names.items()}
        coefficients = _coefficients(lower(op, arrays, strides, order), op, arrays, before)
    replaced = operands_of(arrays, "")
    mapped = {name: each for name, each in arrays.items() if name not in replaced} | operands
    forward = replace(op, before=None if before is None else before.record, trains=False)
    return Training(
        before=before,
        coefficients=coefficients,
        forward=lower(forward, mapped, strides, order),
        weight_gradient=lower(replace(forward, after=None, measures=False), mapped, strides, last),
        sources=tuple(_source_gradient(forward, mapped, name, strides[name]) for name in strides),
    )


def _source_gradient(op: Convolution, arrays: Specs, name: str, strides: Shape) -> SourceGradient:
    source, index = arrays[name], SOURCES.index(name)
    channels, upsampling = source.shape[op.channel_axis], op.upsampling[index]
    last = op.channels_last(len(strides))
    is_last = layout.is_dense(source.shape, strides, last)
    order = last if is_last else layout.memory_order(source.shape, strides)
    # The scatter reads the map's input where it writes that input's gradient.
    upsamples = max(upsampling, default=1) > 1
    differentiates = op.before is not None and is_last and not upsamples
    product = None
    if (backward := _input_gradient(op, arrays)) is not None:
        backward = replace(backward, is_gradient=True)
        dy = source._replace(shape=op.result_shape(arrays))
        given = {"x": dy, "weight": _narrowed(arrays["weight"], weight_axis_of(op), channels)}
        if differentiates:
            assert op.before is not None
            backward = replace(backward, after=op.before, differentiates=True)
            for slot, each in operands_of(arrays, "").items():
                is_by_sample = op.before.role(slot) == SAMPLE_CHANNELS
                shape = (source.shape[0], channels) if is_by_sample else (channels,)
                given[AFTER + slot] = each._replace(shape=shape)
        dy_strides = {"x": layout.dense_strides(dy.shape, last)}
        product = lower(backward, given, dy_strides, last if upsamples else order)
    first_channel = arrays["x"].shape[op.channel_axis] if index else 0
    return SourceGradient(name, first_channel, channels, upsampling, order, product, differentiates)


def weight_axis_of(op: Convolution) -> int:
    """Returns the weight's axis that has the input's channels."""
    return 0 if op.kind is LayerKind.TRANSPOSED else 1


def _narrowed(array: ArraySpec, axis: int, size: int) -> ArraySpec:
    return array._replace(shape=(*array.shape[:axis], size, *array.shape[axis + 1 :]))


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
