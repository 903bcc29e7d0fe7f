"""Compares the kernels of a convolution in training with the float64 reference.

Results have the names of the sample's arrays: each trained one stands for its gradient, and each
running statistic for its new value. The gradient of "x" is that of the joined sources.
"""

import math
from typing import Any

import numpy as np

from normkit import _cpu
from normkit._command.check import layers
from normkit._command.check.arguments import Floats, channels_last
from normkit._command.check.layers import Arrays
from normkit._core.convolution import AFTER, CORRECTIONS, ConvolutionProblem
from normkit._core.fusion import TENSORS
from normkit._core.interfaces import OutOfRange
from normkit._core.layout import Order
from normkit._core.winograd import Tiling
from normkit._devices.layer_samples import BEFORE, LayerSample
from normkit._devices.samples import AFFINE, RUNNING
from normkit._ops.binding import OperatorCall
from normkit._ops.chained import Chained
from normkit._ops.convolution_backward import CoefficientsCall, WeightGradientCall
from normkit._ops.convolution_call import ConvolutionCall, Convolved, Measurer
from normkit._ops.convolution_lowering import summed_by
from normkit._ops.convolution_maps import CENTER, CORRECTING, A, AsMap, B
from normkit._ops.convolution_training import SourceGradient, weight_axis_of
from normkit.numpy._memory import NumpyMemory

_Named = dict[str, Any]
_RUNNING = [BEFORE + name for name in RUNNING]


def make_arrays(sample: LayerSample) -> dict[str, Floats]:
    dy = np.random.default_rng(1).standard_normal(sample.lower().result.shape)
    return layers.make_arrays(sample) | {"dy": channels_last(dy).astype(np.float32)}


def _copy_running(arrays: Arrays, dtype: str) -> dict[str, Floats]:
    return {name: arrays[name].astype(dtype) for name in _RUNNING if name in arrays}


def _chosen(problem: ConvolutionProblem, tiling: Tiling | None) -> Tiling | None:
    return tiling if tiling in problem.tilings else None


def _convolve(problem: ConvolutionProblem, arrays: _Named, tiling: Tiling | None) -> Convolved[Any]:
    call = ConvolutionCall(problem, NumpyMemory(), _cpu, tiling=_chosen(problem, tiling))
    if (found := call.run(arrays)) is None:
        raise OutOfRange
    return found


def _map(record: Chained, arrays: _Named, order: Order) -> tuple[OperatorCall[Any], _Named]:
    """Returns a map's call, and the arrays as that reads them."""
    call = OperatorCall(
        record, arrays, NumpyMemory(), _cpu, order=order, dtype="float32", may_keep_result=False
    )
    return call, call.conformer.conform_all(arrays, call.problem.inputs)


def _through_map(
    source: SourceGradient, before: AsMap | None, arrays: _Named, tiling: Tiling | None
) -> _Named:
    """Returns the gradients of the map's slots, in one source's channels.

    `arrays` has the joined sources as "x", and this source's share of the weight.
    """
    assert source.product is not None
    channels = slice(source.first_channel, source.first_channel + source.channels)
    slots = ["x", *(() if before is None else before.names)]
    own = {
        name: each[channels] if each.ndim == 1 else each[:, channels]
        for name, each in arrays.items()
        if name in slots
    }
    given = {AFTER + name: each for name, each in own.items()}
    given |= {"x": arrays["dy"], "weight": arrays["weight"]}
    dz, _, sums = _convolve(source.product, given, tiling)
    if before is None:
        return {"x": dz}
    if source.differentiates:
        rows = [] if sums is None else sums.astype(np.float32)
        return dict(zip(summed_by(before.record), rows, strict=True), x=dz)
    call, own = _map(before.record, own, source.order)
    return call.backward(own | {"dy": dz, "statistics": call.programs.new_statistics()}, True)


def run(sample: LayerSample, arrays: Arrays, tiling: Tiling | None = None) -> _Named:
    """Runs both passes, or raises `OutOfRange`. It leaves out the gradients that have no kernel."""
    plan, (op, names, _), memory = sample.lower_training(), sample.check(), NumpyMemory()
    found: _Named = _copy_running(arrays, "float32")
    named = {own: found.get(name, arrays[name]) for own, name in names.items()}
    norm = None if plan.coefficients is None else CoefficientsCall(plan.coefficients, memory, _cpu)
    if norm is not None:
        if not norm.problem.norm.frozen:
            named |= Measurer(plan.forward, memory, _cpu).moments_of(named, {})
        named |= norm.forward(named)
    slots = {} if plan.before is None else plan.before.names
    mapped = named | {slot: named[name] for slot, name in slots.items()} | {"dy": arrays["dy"]}
    found["y"] = _convolve(plan.forward, mapped, tiling).y
    problem = plan.weight_gradient
    found |= WeightGradientCall(problem, memory, _cpu, _chosen(problem, tiling)).run(mapped)
    if any(source.product is None for source in plan.sources):
        return found

    x, cuts = layers.joined(sample, arrays), [source.first_channel for source in plan.sources[1:]]
    weights = np.split(arrays["weight"], cuts, weight_axis_of(op))
    parts = [
        _through_map(source, plan.before, mapped | {"x": x, "weight": weight}, tiling)
        for source, weight in zip(plan.sources, weights, strict=True)
    ]
    dx = np.concatenate([part.pop("x") for part in parts], axis=1)
    terms = {slots[slot]: np.hstack([part[slot] for part in parts]) for slot in parts[0]}
    if norm is not None:
        named |= norm.backward(named | {"da": terms.pop(A), "db": terms.pop(B)})
        terms |= {name: named[f"d{name}"] for name in norm.problem.trained}
        if not norm.problem.norm.frozen:
            operands = x, *(named[name] for name in (CENTER, *CORRECTIONS))
            given = dict(zip(TENSORS, operands, strict=False), x=dx)
            call, given = _map(CORRECTING, given, plan.sources[0].order)
            dx = call.forward(given, keeps_statistics=False)["y"]
    for name, term in terms.items():
        found[names[name]] = term if term.shape == named[name].shape else term.sum(0, np.float64)
    return found | {"x": dx}


def expected(sample: LayerSample, arrays: Arrays) -> _Named:
    running = _copy_running(arrays, "float64")
    y, through_convolution, through_before = layers.reference(sample, {**arrays, **running})
    dz, dweight, dbias = through_convolution(arrays["dy"])
    assert dz is not None
    dx, *affine = gradients = through_before(dz)
    dscale, dshift = getattr(gradients, "modulation", None) or (None, None)
    own = dict(zip(AFFINE, affine, strict=False))
    own |= {"scale": dscale, "shift": dshift, "offset": getattr(gradients, "offset", None)}
    of_before = {BEFORE + name: each for name, each in own.items() if each is not None}
    return running | of_before | {"y": y, "x": dx, "weight": dweight, "bias": dbias}


def errors(sample: LayerSample, arrays: Arrays) -> dict[str, float]:
    """Returns each result's largest error under any tiling, as a share of its largest value."""
    true, results = expected(sample, arrays), [run(sample, arrays, t) for t in sample.tilings]
    return {
        name: float(np.max([layers.relative_error(found[name], true[name]) for found in results]))
        for name in results[0]
    }


def error(sample: LayerSample) -> float:
    try:
        return float(np.max([*errors(sample, make_arrays(sample)).values()]))
    except OutOfRange:
        return math.nan
