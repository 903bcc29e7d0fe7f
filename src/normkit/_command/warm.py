"""`normkit warm` builds CPU kernels ahead of time, on every core, without a framework.

Only the schedules know which variants of a kernel exist. So this takes the sample calls to many
shapes, schedules each of them without any data, and compiles what the schedules would launch.
"""

import argparse
import itertools
import multiprocessing
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

from rich.progress import track

import normkit
from normkit import _cpu, _files, _ops
from normkit._core import layout
from normkit._core.activations import ACTIVATIONS, OFFERED, Choice
from normkit._core.convolution import ConvolutionProblem
from normkit._core.fusion import TENSORS
from normkit._core.layout import Order, Shape
from normkit._core.problem import Problem, Stage
from normkit._core.slots import ArraySpec
from normkit._cpu import cache, compiler
from normkit._cpu.layout import Variant, variant_of
from normkit._cpu.run import Schedule
from normkit._devices.layer_samples import LAYER_SAMPLES, TRAINING_SAMPLES, LayerSample
from normkit._devices.samples import AFFINE, PUBLIC_SAMPLES, RUNNING, Sample
from normkit._ops import roles
from normkit._ops.chained import Chained
from normkit._ops.convolution import Convolution, Depthwise, Transposed
from normkit._ops.convolution_maps import CORRECTING
from normkit._ops.lowering import lower

# These shapes are (batch, channels, positions) or (rows, channels). Between them, in both layouts,
# they take every branch of the schedules that selects a variant: tiny and long rows, one sample and
# several, blocks that stay in cache and blocks that do not.
_SHAPES: list[Shape] = [
    *itertools.product((1, 16), (6, 64), (6, 99)),
    *itertools.product((1,), (6, 8, 64), (1 << 20,)),
    (2, 1 << 20, 6),
    (200, 64, 6),
    *itertools.product((1, 16), (6, 100, 128)),
    # Pipelines also tell apart whole vectors, large groups, few wide rows and many tiny ones.
    (2, 100, 256),
    (1, 8, 256),
    (16, 12, 4000),
    *itertools.product((64,), (1024, 2000)),
    *itertools.product((1,), (4096,), (6, 64)),
    # These blocks are too large for a pipeline, and still keep an activation's slope in cache.
    (1, 16, 100_000),
]
_ACTIVATIONS: list[Choice] = [
    None,
    *((name, 0.01) if ACTIVATIONS[name].parameter else name for name in OFFERED),
]
# A chain with one of these arrays is compiled on first use.
_STEPS = {"offset", "scale", "shift", "shortcut", "gate"}
# These counts take every width of the convolution's product, and every size of its transpositions.
_OUT_CHANNELS = 3, 8, 12, 16, 24, 32, 48, 64, 80, 96
# Training has more kernels for each width, so it gets only the usual ones.
_TRAINED_CHANNELS = 16, 32, 64, 96


def _with_each_activation(sample: Sample) -> list[Sample]:
    """Returns the sample once for each activation, or as it is if it can take none."""
    if "weight" not in sample.arrays or "residual" in sample.arrays:
        return [sample]
    return [_with(sample, activation=activation) for activation in _ACTIVATIONS]


def _with(sample: Sample, **attributes: object) -> Sample:
    return sample._replace(attributes={**sample.attributes, **attributes})


def _variations(sample: Sample) -> Iterator[Sample]:
    """Yields the sample at each shape and along each axis, with and without its weight and bias."""
    lowest_rank = 3 if sample.record is _ops.LocalResponseNorm else 2
    others = tuple(name for name in sample.arrays if name not in AFFINE)
    choices = [AFFINE, ("weight",), ()] if "weight" in sample.arrays else [()]
    for shape, parameters in itertools.product(_SHAPES, choices):
        if len(shape) >= lowest_rank:
            varied = sample._replace(shape=shape, arrays=others + parameters)
            if "axis" in sample.attributes:
                yield from (_with(varied, axis=axis) for axis in range(len(shape)))
            else:
                yield varied


def _problem(sample: Sample, order: Order, dtype: str, parameter_dtype: str) -> Problem:
    parameters = *AFFINE, *RUNNING, "gain", "u"
    specs = {
        name: ArraySpec(shape, parameter_dtype if name in parameters else dtype, "cpu")
        for name, shape in sample.shapes.items()
    }
    strides = layout.dense_strides(sample.shape, order)
    op = sample.check(specs)
    return lower(op, op.in_slots(specs), strides, order, dtype)


def _schedules(sample: Sample, dtype: str) -> Iterator[Schedule]:
    """Yields the schedule of every stage in both layouts, with 16-bit and float32 parameters."""
    planar = layout.contiguous_order(sample.shape)
    channels_last = layout.channels_last_order(len(planar))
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
        if sample.record is _ops.InstanceNorm:  # In PyTorch its result is always planar.
            strides = layout.dense_strides(sample.shape, planar)
            if transposed := _cpu.transposing(problem._replace(output_strides=strides)):
                for stage in usual_stages:
                    yield _cpu.schedule(transposed, stage)


def _with_channels(sample: LayerSample, count: int) -> LayerSample:
    """Gives the first source this many channels."""
    return sample._replace(
        shape=(sample.shape[0], count + sample.second_channels, *sample.shape[2:])
    )


def _layer_variations(sample: LayerSample) -> Iterator[LayerSample]:
    """The product and the steps are compiled apart, so their variations need not be combined."""
    if sample.trains:
        for count in _TRAINED_CHANNELS:  # The product for dx has the input's channels as results.
            yield _with_channels(sample, count)._replace(out_channels=count)
    else:
        counts = [sample.out_channels] if sample.record is Depthwise else _OUT_CHANNELS
        gains = [()] if sample.record is Transposed else [(), ("gain",)]
        for count, gain in itertools.product(counts, gains):
            yield sample._replace(out_channels=count, parameters=("bias", *gain))
    for reads, writes, measures, has_bias in itertools.product([False, True], repeat=4):
        yield _with_channels(sample, 64)._replace(
            out_channels=64,
            parameters=("bias",) if has_bias else (),
            reads_planar=reads,
            writes_planar=writes,
            measures=measures,
        )


def _product_schedules(problem: ConvolutionProblem) -> Iterator[Schedule]:
    for tiling in problem.tilings:
        yield _cpu.schedule_filters(problem, tiling)
        yield _cpu.schedule_convolution(problem, tiling, threads=1)


def _layer_schedules(sample: LayerSample) -> Iterator[Schedule]:
    if not sample.trains:
        yield from _product_schedules(sample.lower())
        return
    plan = sample.lower_training()
    for problem in filter(None, (plan.forward, *(source.product for source in plan.sources))):
        yield from _product_schedules(problem)
    for tiling in plan.weight_gradient.tilings:
        yield _cpu.schedule_weight_gradient(plan.weight_gradient, tiling, threads=1)
    if plan.coefficients is not None:
        yield _cpu.schedule_coefficients(plan.coefficients)
        yield _cpu.schedule_corrections(plan.coefficients)


def _map_schedules(record: Chained, *stages: Stage) -> Iterator[Schedule]:
    for shape, order in _images():
        shapes = [roles.shape_of(role, shape, [1]) for role in record.tensor_roles]
        named = {"x": shape} | dict(zip(TENSORS, shapes, strict=False))
        specs = {name: ArraySpec(each, "float32", "cpu") for name, each in named.items()}
        strides = layout.dense_strides(shape, order)
        problem = lower(record, specs, strides, order, "float32", may_keep_result=False)
        yield from (_cpu.schedule(problem, stage) for stage in stages)


def _images() -> Iterator[tuple[Shape, Order]]:
    """Yields each shape that has positions, in both layouts."""
    orders = layout.contiguous_order((1, 1, 1)), layout.channels_last_order(3)
    return itertools.product([shape for shape in _SHAPES if len(shape) == 3], orders)


class _NotStored(Exception):
    """The kernel cache cannot be written."""


_built: set[Variant] = set()
"""This worker process has already built these variants, or found them in the cache."""


def _transpositions(dtype: str) -> Iterator[Schedule]:
    rows = 1 << 15
    for columns in 2, 4, 8, 16:
        copy = _cpu.schedule_transposition((rows, columns), (1, rows), (columns, 1), dtype)
        assert copy is not None  # These matrices are large enough for the kernel.
        yield copy


def _build(sample: Sample, dtype: str) -> None:
    schedules = [schedule for each in _variations(sample) for schedule in _schedules(each, dtype)]
    _store([*schedules, *_transpositions(dtype)])


def _build_layer(sample: LayerSample) -> None:
    _store(schedule for each in _layer_variations(sample) for schedule in _layer_schedules(each))
    # The steps are a map of their own beside a planar source, or a product in PyTorch.
    if sample.trains and (before := sample.lower_training().before):
        _store(_map_schedules(before.record, Stage.FORWARD, Stage.BACKWARD))


def _build_beside_layers() -> None:
    """Layers measure their input as an instance norm does, transpose dy, and correct dx."""
    schedules = [*_map_schedules(CORRECTING, Stage.FORWARD), *_transpositions("float32")]
    for shape, order in _images():
        norm = Sample(_ops.InstanceNorm, shape, {"training": True})
        schedules.append(_cpu.schedule(_problem(norm, order, "float32", "float32"), Stage.MEASURE))
    _store(schedules)


def _store(schedules: Iterable[Schedule]) -> None:
    variants = {variant_of(run) for schedule in schedules for run in schedule}
    for variant in variants - _built:
        _built.add(variant)
        for unit in *compiler.units(variant), compiler.COMPARING:
            if unit is not None and cache.read(unit.name) is None:
                compiler.store(unit)
                if cache.read(unit.name) is None:  # `store` ignores a failure to write.
                    raise _NotStored


def _is_chosen(name: str, words: Sequence[str]) -> bool:
    return not words or any(word in name for word in words)


def _tasks(words: Sequence[str]) -> list[Sample]:
    """Returns the samples that the words select. A process takes all variations of one sample."""
    names = sorted({Convolution.name, *(sample.record.name for sample in PUBLIC_SAMPLES)})
    for word in words:
        if not any(word in name for name in names):
            raise SystemExit(f"normkit warm: {word!r} is in none of {', '.join(names)}")
    tasks = {}
    for sample in PUBLIC_SAMPLES:
        if _is_chosen(sample.record.name, words) and _STEPS.isdisjoint(sample.arrays):
            for each in _with_each_activation(sample):
                tasks[each.record, each.arrays, *each.attributes.items()] = each
    return list(tasks.values())


def main(options: argparse.Namespace) -> None:
    tasks = list(itertools.product(_tasks(options.words), options.dtypes))
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(normkit.get_num_threads(), context) as pool:
        futures = [pool.submit(_build, sample, dtype) for sample, dtype in tasks]
        if _is_chosen(Convolution.name, options.words) and "float32" in options.dtypes:
            layers = LAYER_SAMPLES + TRAINING_SAMPLES
            futures += [pool.submit(_build_layer, sample) for sample in layers]
            futures.append(pool.submit(_build_beside_layers))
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
