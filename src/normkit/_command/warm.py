"""`normkit warm`: builds CPU kernels ahead of time, on every core, without a framework.

Only the schedules know which variants of a kernel exist. So this describes sample calls, without
any data, schedules each of them, and compiles whatever those schedules would launch.
"""

import itertools
import math
import multiprocessing
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from rich.progress import track

import normkit
from normkit import _cpu, _files, _ops
from normkit._core import layout
from normkit._core.activations import ACTIVATIONS, OFFERED, Choice
from normkit._core.layout import Order, Shape
from normkit._core.problem import Problem, Stage
from normkit._core.slots import CHANNELS, ArraySpec
from normkit._cpu import cache, compiler
from normkit._cpu.layout import Variant, variant_of
from normkit._cpu.run import Schedule
from normkit._ops.lowering import lower
from normkit._ops.operator import Attributes, Operator

# Between them, in both layouts, these take every branch of the schedules that selects a variant:
# tiny and long rows, one sample and several, blocks that stay in cache and blocks that do not.
_IMAGES: list[Shape] = [  # (batch, channels, positions)
    *itertools.product((1, 16), (6, 64), (6, 99)),
    (1, 6, 1 << 20),
    (1, 64, 1 << 20),
    (1, 8, 1 << 20),
    (2, 1 << 20, 6),
    (200, 64, 6),
]
_MATRICES: list[Shape] = [(1, 6), (1, 128), (16, 6), (16, 128)]  # (rows, channels)
_ACTIVATIONS: list[Choice] = [
    None,
    *((name, 0.01) if ACTIVATIONS[name].parameter else name for name in OFFERED),
]
_AFFINE = [("weight", "bias"), ("weight",), ()]
_EPS = 1e-5


class _Sample(NamedTuple):
    """A call without its data, dtype and layout."""

    operator: type[Operator]
    shape: Shape
    attributes: Attributes
    arrays: Mapping[str, Shape]  # beside the input


def _affine_samples(
    operator: type[Operator], shape: Shape, parameters: Sequence[str], activation: Choice
) -> Iterator[_Sample]:
    """For an operator that takes a weight, a bias and an activation."""
    channels = shape[1]
    affine: dict[str, Shape] = dict.fromkeys(parameters, (channels,))

    def sample(arrays: Mapping[str, Shape], **attributes: object) -> _Sample:
        return _Sample(operator, shape, {**attributes, "activation": activation}, arrays)

    if operator is _ops.GroupNorm:
        for groups in 1, 2, channels:
            yield sample(affine, groups=groups, eps=_EPS)
    elif issubclass(operator, _ops.InstanceNorm):  # Batch norm is one too.
        running = affine | {"running_mean": (channels,), "running_var": (channels,)}
        for training, arrays in (True, affine), (True, running), (False, running):
            yield sample(arrays, training=training, momentum=0.1, eps=_EPS, unbiased=False)
    elif operator is _ops.Normalize:
        yield sample(affine, p=2, axis=1, eps=1e-12)
    elif issubclass(operator, _ops.AddLayerNorm):
        if activation is None:
            arrays = affine | {"residual": shape}
            yield sample(arrays, normalized_shape=channels, eps=_EPS, channel_axis=1)
    elif issubclass(operator, _ops.LayerNorm):  # RMS norm is one too.
        yield sample(affine, normalized_shape=channels, eps=_EPS, channel_axis=1)


def _samples(operator: type[Operator], shape: Shape) -> Iterator[_Sample]:
    axes = range(len(shape))
    if operator is _ops.LocalResponseNorm:
        if len(shape) > 2:
            for beta in 0.5, 0.6, 0.75, 1:
                yield _Sample(operator, shape, {"size": 5, "alpha": 1e-4, "beta": beta, "k": 1}, {})
    elif operator is _ops.Renorm:
        for axis, p in itertools.product(axes, (1, 2, 2.5, 3, 4, math.inf)):
            yield _Sample(operator, shape, {"p": p, "axis": axis, "max_norm": 1}, {})
    elif operator is _ops.WeightNorm:
        for axis in axes:
            yield _Sample(operator, shape, {"axis": axis}, {"gain": (shape[axis],)})
    elif operator is _ops.SpectralNorm:
        if len(shape) == 2:
            for axis in axes:
                vectors = {"u": (shape[axis],), "v": (shape[1 - axis],)}
                yield _Sample(operator, shape, {"axis": axis}, vectors)
    else:
        for parameters, activation in itertools.product(_AFFINE, _ACTIVATIONS):
            yield from _affine_samples(operator, shape, parameters, activation)


def _problem(sample: _Sample, order: Order, dtype: str, parameter_dtype: str) -> Problem:
    specs = {"x": ArraySpec(sample.shape, dtype, "cpu")}
    for name, shape in sample.arrays.items():
        is_parameter = sample.operator.slots[name].role == CHANNELS
        specs[name] = ArraySpec(shape, parameter_dtype if is_parameter else dtype, "cpu")
    op = sample.operator.check(specs, **sample.attributes)
    return lower(op, specs, layout.dense_strides(sample.shape, order), order, dtype)


def _schedules(sample: _Sample, dtype: str) -> Iterator[Schedule]:
    """Of every stage, in both layouts, and with float32 parameters beside a 16-bit input too."""
    planar = layout.contiguous_order(sample.shape)
    channels_last = (0, *planar[2:], 1)
    parameter_dtypes = {dtype, "float32"} if "16" in dtype else {dtype}
    usual_stages = Stage.FORWARD, Stage.BACKWARD, Stage.REBUILD
    for order, parameter_dtype in itertools.product({planar, channels_last}, parameter_dtypes):
        problem = _problem(sample, order, dtype, parameter_dtype)
        for stage in usual_stages:
            yield _cpu.schedule(problem, stage)
        if problem.fusion.stores:
            yield _cpu.schedule(problem, Stage.BACKWARD_FROM_BOTH)
        if problem.backward_plan.computed and not problem.needs_dx:
            yield _cpu.schedule(problem, Stage.PARAMETERS)
        if sample.operator is _ops.InstanceNorm:  # In PyTorch its result is always planar.
            strides = layout.dense_strides(sample.shape, planar)
            if transposed := _cpu.transposing(problem._replace(output_strides=strides)):
                for stage in usual_stages:
                    yield _cpu.schedule(transposed, stage)


class _NotStored(Exception):
    """The kernel cache cannot be written."""


_built: set[Variant] = set()
"""The variants that this worker process has already been through."""


def _build(samples: Sequence[_Sample], dtype: str) -> None:
    schedules = [schedule for sample in samples for schedule in _schedules(sample, dtype)]
    rows = 1 << 15
    for columns in 2, 4, 8, 16:
        copy = _cpu.schedule_transposition((rows, columns), (1, rows), (columns, 1), dtype)
        assert copy is not None  # These are large enough for the kernel.
        schedules.append(copy)
    variants = {variant_of(run) for schedule in schedules for run in schedule}
    for variant in variants - _built:
        _built.add(variant)
        for unit in *compiler.units(variant), compiler.GATHERING, compiler.COMPARING:
            if unit is not None and cache.read(unit.name) is None:
                compiler.store(unit)
                if cache.read(unit.name) is None:  # Other callers go on with the code in memory.
                    raise _NotStored


def _chosen_operators(words: Sequence[str]) -> list[type[Operator]]:
    operators: list[type[Operator]] = [getattr(_ops, name) for name in _ops.__all__]
    if not words:
        return operators
    names = [operator.name for operator in operators]
    for word in words:
        if not any(word in name for name in names):
            raise SystemExit(f"normkit warm: {word!r} is in none of {', '.join(names)}")
    return [operator for operator in operators if any(word in operator.name for word in words)]


def _tasks(operators: Sequence[type[Operator]]) -> list[list[_Sample]]:
    """Samples that differ only in sizes and axes share most variants, so one process takes them."""
    tasks: dict[tuple[object, ...], list[_Sample]] = {}
    for operator, shape in itertools.product(operators, _IMAGES + _MATRICES):
        for sample in _samples(operator, shape):
            settings = [value for value in sample.attributes.values() if not isinstance(value, int)]
            tasks.setdefault((operator, *settings), []).append(sample)
    return list(tasks.values())


def main(words: Sequence[str], dtypes: Sequence[str]) -> None:
    tasks = _tasks(_chosen_operators(words))
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(normkit.get_num_threads(), context) as pool:
        futures = [pool.submit(_build, samples, dtype) for dtype in dtypes for samples in tasks]
        try:
            for future in track(futures, "Building kernels"):
                future.result()
        except _NotStored:
            pool.shutdown(cancel_futures=True)
            problem = f"cannot write to {cache.folder()}, which may be read-only or on a full disk"
            raise SystemExit(f"normkit warm: {problem}") from None
    _files.remove_abandoned(cache.folder())
    count = len(list(cache.folder().glob("*.o")))
    print(f"{count} compiled pieces are in {cache.folder()}")
