"""`normkit warm`: builds kernels ahead of time, on every core, without a framework."""

import itertools
import multiprocessing
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

from rich.progress import track

import normkit
from normkit import _cpu, _ops
from normkit._core import layout
from normkit._core.activations import ACTIVATIONS, OFFERED
from normkit._core.layout import Shape
from normkit._core.problem import Stage
from normkit._core.slots import CHANNELS, ArraySpec
from normkit._cpu import cache, compiler
from normkit._cpu.layout import variant_of
from normkit._ops.lowering import lower

# Between them, in both layouts, these take every branch of the schedules that selects a variant:
# tiny and long rows, one sample and several, blocks that stay in cache and blocks that do not.
_IMAGES = [
    *(
        (batch, channels, positions)
        for batch in (1, 16)
        for channels in (6, 64)
        for positions in (6, 99)
    ),
    *((1, channels, 1 << 20) for channels in (6, 64)),
    (1, 8, 1 << 20),
    (2, 1 << 20, 6),
    (200, 64, 6),
]
_MATRICES = [(rows, channels) for rows in (1, 16) for channels in (6, 128)]
_ACTIVATIONS = [None, *((name, 0.01) if ACTIVATIONS[name].parameter else name for name in OFFERED)]
_AFFINE = [("weight", "bias"), ("weight",), ()]


class _Sample(NamedTuple):
    record: Any
    shape: Shape
    attributes: tuple[Any, ...]
    arrays: Mapping[str, Shape]


def _samples(record: Any) -> Iterator[_Sample]:
    for shape in _IMAGES + _MATRICES:
        vector = shape[1:2]
        for names, activation in itertools.product(_AFFINE, _ACTIVATIONS):
            arrays = dict.fromkeys(names, vector)
            running = arrays | {"running_mean": vector, "running_var": vector}
            if record is _ops.GroupNorm:
                for groups in 1, 2, shape[1]:
                    yield _Sample(record, shape, (groups, 1e-5, 1, activation), arrays)
            elif issubclass(record, _ops.InstanceNorm):
                for training, given in (True, arrays), (True, running), (False, running):
                    yield _Sample(record, shape, (training, 0.1, 1e-5, 1, activation, False), given)
            elif record is _ops.Normalize:
                yield _Sample(record, shape, (2, 1, 1e-12, activation), arrays)
            elif "residual" in record.slots and activation is None:
                yield _Sample(record, shape, (shape[1], 1e-5, 1), arrays | {"residual": shape})
            elif "gate" in record.slots:
                yield _Sample(record, shape, (shape[1], 1e-5, 1, activation), arrays)
        if record is _ops.LocalResponseNorm and len(shape) > 2:
            yield from (
                _Sample(record, shape, (5, 1e-4, beta, 1, 1, "torch"), {})
                for beta in (0.5, 0.6, 0.75, 1)
            )
        for axis in range(len(shape)):
            if record is _ops.Renorm:
                yield from (
                    _Sample(record, shape, (p, axis, 1), {})
                    for p in (1, 2, 2.5, 3, 4, float("inf"))
                )
            elif record is _ops.WeightNorm:
                yield _Sample(record, shape, (axis,), {"gain": (shape[axis],)})
            elif record is _ops.SpectralNorm and len(shape) == 2:
                yield _Sample(
                    record, shape, (axis,), {"u": (shape[axis],), "v": (shape[1 - axis],)}
                )


def _schedules(sample: _Sample, dtype: str) -> Iterator[Any]:
    record, shape, attributes, arrays = sample
    planar = layout.contiguous_order(shape)
    for order, small in itertools.product(
        {planar, (0, *planar[2:], 1)}, {dtype, "float32" if "16" in dtype else dtype}
    ):
        specs = {
            name: ArraySpec(own, small if record.slots[name].role == CHANNELS else dtype, "cpu")
            for name, own in {"x": shape, **arrays}.items()
        }
        problem = lower(
            record.check(specs, *attributes),
            specs,
            layout.dense_strides(shape, order),
            order,
            dtype,
        )
        stages = [Stage.FORWARD, Stage.BACKWARD, Stage.REBUILD]
        stages += [Stage.BACKWARD_FROM_BOTH] * bool(problem.chain.stores)
        stages += [Stage.PARAMETERS] * (bool(problem.tape.computed) and not problem.needs_dx)
        yield from (_cpu.schedule(problem, stage) for stage in stages)
        to_planar = problem._replace(output_strides=layout.dense_strides(shape, planar))
        if turned := record is _ops.InstanceNorm and _cpu.turned(to_planar):
            yield from (_cpu.schedule(turned, stage) for stage in stages[:3])


_variants: set[Any] = set()


def _build(samples: Sequence[_Sample], dtype: str) -> None:
    schedules = [schedule for sample in samples for schedule in _schedules(sample, dtype)]
    schedules += [
        _cpu.transposition((1 << 15, side), (1, 1 << 15), (side, 1), dtype)
        for side in (2, 4, 8, 16)
    ]
    for variant in {variant_of(run) for schedule in schedules for run in schedule} - _variants:
        _variants.add(variant)
        for unit in filter(None, compiler.units(variant)):
            if cache.read(unit.name) is None:
                compiler.store(unit)


def main(words: Sequence[str], dtypes: Sequence[str]) -> None:
    records = [getattr(_ops, name) for name in _ops.__all__]
    names = [record.name for record in records]
    if unknown := [word for word in words if not any(word in name for name in names)]:
        raise SystemExit(f"normkit warm: {unknown[0]!r} is in none of {', '.join(names)}")
    chosen = [
        record for record in records if not words or any(word in record.name for word in words)
    ]
    tasks: dict[Any, list[_Sample]] = {}
    for sample in itertools.chain.from_iterable(map(_samples, chosen)):
        # Those with the same settings share most variants, so one process takes them.
        settings = [each for each in sample.attributes if not isinstance(each, int)]
        tasks.setdefault((sample.record, *settings), []).append(sample)
    with ProcessPoolExecutor(
        normkit.get_num_threads(), multiprocessing.get_context("spawn")
    ) as pool:
        futures = [
            pool.submit(_build, samples, dtype) for dtype in dtypes for samples in tasks.values()
        ]
        for future in track(futures, "Building kernels"):
            future.result()
    if not (count := len(list(cache.folder().glob("*.o")))):
        raise SystemExit(f"normkit warm: cannot write to {cache.folder()}")
    print(f"{count} compiled pieces are in {cache.folder()}")
