"""Lowers a checked convolution or linear layer to the problem that a device is told."""

import functools
import math
from collections.abc import Mapping

from normkit._core import expression, layout
from normkit._core.convolution import (
    AFTER,
    SOURCES,
    ConvolutionProblem,
    Interleaving,
    LayerKind,
    Source,
    Steps,
    Volume,
    as_volume,
)
from normkit._core.expression import Expression
from normkit._core.fusion import DY, TENSORS, Fusion, X, differentiate
from normkit._core.layout import CollapsedShape, Order, Shape
from normkit._core.problem import Moments, Operand
from normkit._core.slots import CHANNELS, ELEMENTS, SAMPLE_CHANNELS, Specs
from normkit._core.winograd import DIRECT
from normkit._ops.batch_norm import InstanceNorm
from normkit._ops.chained import Chained
from normkit._ops.convolution import Convolution, operands_of
from normkit._ops.group_norm import GroupNorm

_PARAMETERS = "weight", "gain", "bias"


def lower(
    op: Convolution, arrays: Specs, strides: Mapping[str, Shape], order: Order
) -> ConvolutionProblem:
    """`strides` are the sources', and `order` is the one in which the result is wanted."""
    x, y, axis = op.input_shape(arrays), op.result_shape(arrays), op.channel_axis % len(order)
    positions = [each for each in range(1, len(order)) if each != axis]
    last, planar = op.channels_last(len(order)), (0, axis, *positions)

    def as_operand(shape: Shape, own_strides: Shape, may_transpose: bool) -> tuple[Operand, bool]:
        """Returns the form in which the kernel takes a tensor, and whether that is planar."""
        if layout.is_dense(shape, own_strides, last):
            return Operand(ELEMENTS, shape, own_strides, "float32"), False
        if may_transpose and layout.is_dense(shape, own_strides, planar):
            return Operand(ELEMENTS, shape, own_strides, "float32"), True
        return _dense(ELEMENTS, shape, last), False

    inputs, sources = {}, []
    for name, factors in zip(SOURCES, op.upsampling, strict=False):
        inputs[name], is_planar = as_operand(arrays[name].shape, strides[name], op.dilation == 1)
        sources.append(Source(arrays[name].shape[axis], as_volume(factors, 1), is_planar))
    result, writes_planar = as_operand(y, layout.dense_strides(y, order), not op.interleaves)
    before = _steps(op.before, arrays, "", x[axis], last)
    after = _steps(op.after, arrays, AFTER, y[axis], last)
    if op.differentiates:
        after = _differentiated(after, op, _dense(ELEMENTS, y, last))
    flat = {n: _dense(CHANNELS, arrays[n].shape, last) for n in _PARAMETERS if n in arrays}
    bias = {"bias": flat.pop("bias")} if "bias" in flat else {}
    filter_shape = arrays["weight"].shape[2:] or (1,)
    has_neighbours = max(*filter_shape, *op.stride, op.dilation) > 1
    is_pointwise = not (has_neighbours or op.upsamples or any(map(any, op.padding)))

    def size_of(shape: Shape) -> Volume:
        sizes = [shape[each] for each in positions]
        return as_volume([math.prod(sizes)] if is_pointwise else sizes, 1)

    problem = ConvolutionProblem(
        kind=op.kind,
        samples=y[0],
        sources=tuple(sources),
        input_size=size_of(x),
        output_size=size_of(y),
        interleaving=_one_phase(size_of(y)),
        out_channels=y[axis],
        filter_shape=filter_shape,
        padding=as_volume([front for front, _ in op.padding], 0),
        stride=as_volume(op.stride, 1),
        dilation=op.dilation,
        before=before,
        after=after,
        inputs={**inputs, **bias, **before.operands, **after.operands},
        weights=flat,
        result=result,
        writes_planar=writes_planar,
        measures=op.measures,
        is_flipped=op.is_flipped,
    )
    if op.kind is LayerKind.TRANSPOSED:
        return _in_phases(problem)
    # No norm reads a gradient, so a ripple on it does no harm.
    if problem.tilings != [DIRECT] and not op.is_gradient and _may_be_flat(op, filter_shape):
        return problem._replace(measures=True)
    return _as_one_sample(problem) if is_pointwise else problem


def _may_be_flat(op: Convolution, filter_shape: Shape) -> bool:
    """Transforms leave a ripple on a flat result, which only its moments show.

    Zeros around the input keep a result from being flat.
    """
    axes = zip(filter_shape, op.padding, strict=True)
    return any(length > 1 and not any(zeros) for length, zeros in axes)


def _one_phase(size: Volume) -> Interleaving:
    return Interleaving(Volume(1, 1, 1), Volume(0, 0, 0), size)


def _in_phases(problem: ConvolutionProblem) -> ConvolutionProblem:
    """Restates a transposed convolution, whose stride and padding are those of its result.

    With the stride s, y[q · s + r − padding] is the sum over j of x[q − j] · weight[j · s + r].
    """
    phases, size, rank = problem.stride, problem.output_size, len(problem.filter_shape)
    lengths = [k // s for k, s in zip(as_volume(problem.filter_shape, 1), phases, strict=True)]
    firsts, cropped = zip(*map(divmod, problem.padding, phases), strict=True)
    counts = [-(-(n + c) // s) for n, c, s in zip(size, cropped, phases, strict=True)]
    return problem._replace(
        output_size=Volume(*counts),
        interleaving=Interleaving(phases, Volume(*cropped), size),
        filter_shape=tuple(lengths[-rank:]),
        padding=Volume(*(k - 1 - first for k, first in zip(lengths, firsts, strict=True))),
        stride=Volume(1, 1, 1),
    )


def _as_one_sample(problem: ConvolutionProblem) -> ConvolutionProblem:
    """Joins the samples where nothing tells them apart, since a strip ends with its sample."""
    has_planes = problem.writes_planar or any(source.is_planar for source in problem.sources)
    by_sample = any(operand.role == SAMPLE_CHANNELS for operand in problem.inputs.values())
    if has_planes or by_sample or problem.measures or problem.before.needs_moments:
        return problem
    size = Volume(1, 1, problem.samples * problem.input_size.width)
    return problem._replace(
        samples=1, input_size=size, output_size=size, interleaving=_one_phase(size)
    )


def _steps(side: Chained | None, arrays: Specs, prefix: str, channels: int, last: Order) -> Steps:
    if side is None:
        return Steps(X, None, {}, {})
    own = operands_of(arrays, prefix)
    whole = _prefixed(side.expressions.after, prefix, (*own, *side.numbers))
    norm = None
    if isinstance(side, GroupNorm):
        norm = Moments(side.group_count(channels), side.eps)
    elif isinstance(side, InstanceNorm):
        norm = side.reduction(own, CollapsedShape(1, 1, channels, 1))
    return Steps(
        whole,
        norm,
        operands={prefix + n: _dense(side.role(n), each.shape, last) for n, each in own.items()},
        numbers={prefix + name: number for name, number in side.numbers.items()},
    )


def summed_by(side: Chained) -> tuple[str, ...]:
    """Returns the operands whose gradients a record that `differentiates` sums, in their order."""
    return tuple(filter(side.is_trained, TENSORS[: len(side.tensor_roles)]))


def _differentiated(steps: Steps, op: Convolution, x: Operand) -> Steps:
    """Returns the map's backward pass. That gets the convolution's result as its dy."""
    assert op.after is not None
    trained = tuple(AFTER + name for name in summed_by(op.after))
    terms = differentiate(Fusion(after=steps.expression), trained, False, False).terms
    new = {DY.name: X, X.name: expression.operand(AFTER + X.name)}
    dx, *sums = (expression.substitute(term, new) for term in terms.values())
    operands = {**steps.operands, AFTER + X.name: x}
    return steps._replace(expression=dx, operands=operands, sums=tuple(sums))


@functools.lru_cache(maxsize=1024)  # Each new size of a layer asks again.
def _prefixed(whole: Expression, prefix: str, names: tuple[str, ...]) -> Expression:
    return expression.substitute(whole, {name: expression.operand(prefix + name) for name in names})


def _dense(role: str, shape: Shape, last: Order) -> Operand:
    """`last` is the order of a tensor whose channels are adjacent."""
    order = last if role == ELEMENTS else layout.contiguous_order(shape)
    return Operand(role, shape, layout.dense_strides(shape, order), "float32")
