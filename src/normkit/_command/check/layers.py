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
from normkit._ops.convolution import Transposed
from normkit._ops.convolution_call import ConvolutionCall, Convolved
from normkit._reference.arrays import Pullback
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


def _apply(sample: LayerSample, prefix: str, x: Floats, arrays: Arrays) -> tuple[Floats, Pullback]:
    """Applies one side, whose running statistics it may update."""
    if (side := sample.sides.get(prefix)) is None:
        return x, lambda dy: (np.asarray(dy),)
    own = {name: arrays[prefix + name] for name in side.arrays}
    keywords = keywords_for(side, own, NUMPY_NAMES)
    keywords.pop("unbiased", None)  # The reference's running variance always is.
    if side.record is _ops.GroupNorm:
        return _reference.group_norm(x, **keywords)
    if side.record is _ops.Map:  # A norm with these statistics changes nothing.
        del keywords["axis"]
        zeros = np.zeros(x.shape[1])
        keywords |= {"running_mean": zeros, "running_var": zeros, "eps": 1.0, "training": False}
    return _reference.instance_norm(x, pooled=side.record is _ops.BatchNorm, **keywords)


def joined(sample: LayerSample, arrays: Arrays) -> Floats:
    x = arrays[SOURCES[0]]
    for axis in range(2, x.ndim):
        x = x.repeat(sample.upsampling, axis)
    return np.concatenate([x, arrays[SOURCES[1]]], axis=1) if SOURCES[1] in arrays else x


def reference(sample: LayerSample, arrays: Arrays) -> tuple[Floats, Pullback, Pullback]:
    """Returns the result, and the pullbacks of the convolution and of the steps before it."""
    x, through_before = _apply(sample, BEFORE, joined(sample, arrays), arrays)
    weight = arrays["weight"]
    if "gain" in arrays:
        weight, _ = _reference.weight_norm(weight, arrays["gain"], axis=0)
    given = x, weight, arrays.get("bias"), sample.geometry.padding
    if sample.record is Transposed:
        y, pullback = _reference.transposed_convolution(*given, sample.stride)
    else:
        y, pullback = _reference.convolution(*given, sample.dilation, sample.stride)
    return _apply(sample, AFTER, y, arrays)[0], pullback, through_before


def expected(sample: LayerSample, arrays: Arrays) -> Floats:
    return reference(sample, arrays)[0]


def relative_error(found: Floats, true: Floats) -> float:
    return float(abs(found - true).max() / (abs(true).max() or 1))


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
    return float(np.max([relative_error(*pair) for pair in pairs]))


def label(sample: LayerSample) -> str:
    words = [f"convolution {sample.shape} float32 filter={sample.filter_shape}"]
    words += [f"{prefix[:-1]}={side.record.name}" for prefix, side in sample.sides.items()]
    return " ".join([*words, "with gradients"] if sample.trains else words)
