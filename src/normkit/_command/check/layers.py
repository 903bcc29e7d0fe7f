"""Compares the convolution's kernel, and the steps inside it, with the float64 reference."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from normkit import _cpu, _ops, _reference
from normkit._command.check.arguments import NUMPY_NAMES, Floats, channels_last, keywords_for
from normkit._core.convolution import AFTER, SOURCES
from normkit._core.winograd import Tiling
from normkit._devices.layer_samples import BEFORE, LayerSample
from normkit._devices.samples import Sample
from normkit._ops.convolution import Transposed
from normkit._ops.convolution_call import ConvolutionCall, Convolved
from normkit.numpy._memory import NumpyMemory

Arrays = Mapping[str, Floats]


def make_arrays(sample: LayerSample) -> dict[str, Floats]:
    random, arrays = np.random.default_rng(0), {}
    for name, shape in sample.shapes.items():
        values = random.standard_normal(shape) + (sample.mean if name in SOURCES else 0)
        if name == "weight":
            values /= math.sqrt(values[0].size)
        elif name.endswith("running_var"):
            values = np.exp(values / 2)
        elif name in SOURCES and not sample.reads_planar:
            values = channels_last(values)
        arrays[name] = values.astype(np.float32)
    return arrays


def run(sample: LayerSample, arrays: Arrays, tiling: Tiling | None = None) -> Convolved[Any] | None:
    op, names, _ = sample.check()
    named: dict[str, Any] = {own: arrays[name] for own, name in names.items()}
    order = sample.order(sample.writes_planar)
    return ConvolutionCall.for_arrays(
        op, named, NumpyMemory(), _cpu, order=order, tiling=tiling
    ).run(named)


def _apply(side: Sample, x: Floats, arrays: Arrays, prefix: str) -> Floats:
    own = {name: arrays[prefix + name] for name in side.arrays}
    keywords = keywords_for(side, own, NUMPY_NAMES)
    if side.record is _ops.GroupNorm:
        return _reference.group_norm(x, **keywords)[0]
    if side.record is _ops.Map:  # A norm with these statistics changes nothing.
        del keywords["axis"]
        zeros = np.zeros(x.shape[1])
        keywords |= {"running_mean": zeros, "running_var": zeros, "eps": 1.0, "training": False}
    return _reference.instance_norm(x, pooled=side.record is _ops.BatchNorm, **keywords)[0]


def expected(sample: LayerSample, arrays: Arrays) -> Floats:
    x, weight, sides = arrays[SOURCES[0]], arrays["weight"], sample.sides
    for axis in range(2, x.ndim):
        x = x.repeat(sample.upsampling, axis)
    if SOURCES[1] in arrays:
        x = np.concatenate([x, arrays[SOURCES[1]]], axis=1)
    if BEFORE in sides:
        x = _apply(sides[BEFORE], x, arrays, BEFORE)
    if "gain" in arrays:
        weight, _ = _reference.weight_norm(weight, arrays["gain"], axis=0)
    padding, bias = sample.geometry.padding, arrays.get("bias")
    if sample.record is Transposed:
        y = _reference.transposed_convolution(x, weight, bias, padding, sample.stride)
    else:
        y = _reference.convolution(x, weight, bias, padding, sample.dilation, sample.stride)
    return _apply(sides[AFTER], y, arrays, AFTER) if AFTER in sides else y


def error(sample: LayerSample) -> float:
    """Returns the largest error of any tiling, in the result or in its moments.

    An error is a share of the largest value. The moments are those of the result as it is stored.
    """
    arrays, pairs = make_arrays(sample), []
    true = expected(sample, arrays)
    for tiling in sample.tilings:
        if (found := run(sample, arrays, tiling)) is None:
            return math.nan
        pairs.append((found.y, true))
        if found.moments is not None:
            rows = found.y.astype(np.float64).reshape(math.prod(true.shape[:2]), -1)
            means, variances = found.moments.reshape(-1, 2).T
            pairs += [(means, rows.mean(1)), (variances, rows.var(1))]
    return float(np.max([abs(a - b).max() / (abs(b).max() or 1) for a, b in pairs]))


def label(sample: LayerSample) -> str:
    words = [f"convolution {sample.shape} float32 filter={sample.filter_shape}"]
    words += [f"{prefix[:-1]}={side.record.name}" for prefix, side in sample.sides.items()]
    return " ".join(words)
