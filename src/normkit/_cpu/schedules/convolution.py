"""Schedules a convolution, and the transform of its weights."""

import functools
import math
import operator

from normkit._core.contraction import round_each_step
from normkit._core.convolution import (
    MOMENTS,
    ConvolutionProblem,
    LayerKind,
    Steps,
    Volume,
    as_volume,
    moments_operand,
)
from normkit._core.expression import Expression
from normkit._core.fusion import Fusion
from normkit._core.hoisting import Hoisted, hoist
from normkit._core.problem import Operand
from normkit._core.slots import CHANNELS, ELEMENTS, SAMPLE_CHANNELS
from normkit._core.winograd import DIRECT, Tiling
from normkit._cpu.kernels.convolution import (
    filters,
    forward,
    gathering,
    scattering,
    statistics,
    strips,
)
from normkit._cpu.kernels.convolution.depthwise import FilterRow
from normkit._cpu.kernels.convolution.product import FEWER_TILES
from normkit._cpu.kernels.convolution.transforms import product_pitch
from normkit._cpu.run import Launch, Run, Schedule, fields_of
from normkit._cpu.schedules.convolution_blocks import Cut
from normkit._cpu.schedules.convolution_direct import cut_for
from normkit._cpu.schedules.grid import divide_up
from normkit._cpu.simd.generated import LANES
from normkit._cpu.simd.squares import side_for
from normkit._cpu.simd.sweeps import is_tiny
from normkit._cpu.steps import CONVOLVE, MERGE, PREPARE

# This many multiply-adds take about as long as a norm takes for one element.
_PRODUCTS_PER_ELEMENT = 16
# One task transforms about this many of each output channel's weights.
_WEIGHTS_PER_PIECE = 288
# This many weights stay in a core's cache beside a block, and so need no prefetch.
_FEW_WEIGHTS = 1 << 16


def transformed_filters(problem: ConvolutionProblem, tiling: Tiling) -> Operand:
    return _filters_of(cut_for(problem, tiling))


def _filters_of(cut: Cut) -> Operand:
    return Operand(ELEMENTS, (cut.weights,), (1,), "float32")


def schedule_filters(problem: ConvolutionProblem, tiling: Tiling) -> Schedule:
    cut, phases = cut_for(problem, tiling), problem.interleaving.phases
    whole = Volume(*map(operator.mul, as_volume(problem.filter_shape, 1), phases))
    y, has_gain = _filters_of(cut), "gain" in problem.weights
    size, is_direct = math.prod(whole), tiling == DIRECT
    piece = max(_WEIGHTS_PER_PIECE // size, 1)
    settings = filters.Settings(
        channels=problem.filter_channels,
        padded_channels=problem.filter_channels if is_direct else cut.terms,
        piece=piece,
        out_channels=problem.out_channels,
        bands=cut.bands,
        band_width=cut.band,
        filter_size=size,
        filter_height=whole.height,
        filter_width=whole.width,
        places=cut.places,
        terms=cut.terms,
        panel_pitch=cut.panel_pitch,
        band_pitch=tiling.points * cut.panel_pitch,
    )
    is_transposed = problem.kind is LayerKind.TRANSPOSED
    adjacent = size if is_transposed else size * problem.filter_channels
    constants = filters.Constants(
        tiling=tiling,
        band=cut.band,
        weights_per_filter=1 if is_direct else size,
        is_direct=is_direct,
        is_transposed=is_transposed,
        has_gain=has_gain,
        square_side=side_for(min(cut.band, problem.out_channels), adjacent),
    )
    launches = [Launch(PREPARE, cut.bands)] if has_gain else []
    launches.append(Launch(CONVOLVE, cut.bands * divide_up(settings.padded_channels, piece)))
    run = Run(
        filters.KERNEL,
        launches,
        size=y.shape[0],
        compute_dtype="float32",
        arrays={"y": y, "weight": problem.weights["weight"]._replace(role=ELEMENTS)}
        | ({"gain": problem.weights["gain"]} if has_gain else {}),
        settings=fields_of(settings, _phases(problem)),
        constants=fields_of(constants),
        lengths=fields_of(filters.Lengths(piece * size * cut.band, cut.bands * cut.band)),
    )
    return (run,)


def schedule_convolution(problem: ConvolutionProblem, tiling: Tiling, threads: int) -> Schedule:
    cut = cut_for(problem, tiling)
    blocks, norms = cut.blocks(threads), _norm_settings(problem, cut)
    launches = [Launch(CONVOLVE, blocks.tile_parts * blocks.plane_parts * blocks.band_parts)]
    if problem.before.norm or problem.after.norm:
        launches.insert(0, Launch(PREPARE, problem.samples // norms.pool))
    arrays = {"filters": _filters_of(cut), "y": problem.result}
    if problem.before.needs_moments:
        for name, source in zip(MOMENTS, problem.sources, strict=False):
            arrays[name] = moments_operand(problem.samples, source.channels)
    if problem.measures:
        arrays["statistics"] = moments_operand(problem.samples, problem.out_channels)
        launches.append(Launch(MERGE, problem.samples))
    pitches = cut.pitches(blocks)
    run = Run(
        forward.KERNEL,
        launches,
        size=cut.products // _PRODUCTS_PER_ELEMENT + math.prod(problem.result.shape),
        compute_dtype="float32",
        arrays=arrays | dict(problem.inputs),
        settings=fields_of(
            _sizes(problem), _phases(problem), _sources(problem), cut.tiles, blocks, pitches, norms
        ),
        constants=_constants(problem, cut),
        lengths=fields_of(_lengths(problem, cut, blocks, pitches)),
        numbers={**problem.before.numbers, **problem.after.numbers},
    )
    return (run,)


def _sizes(problem: ConvolutionProblem) -> strips.Sizes:
    counts = problem.samples, problem.channels, problem.out_channels
    volumes = *problem.input_size, *problem.output_size, *problem.padding, *problem.stride
    return strips.Sizes(*counts, *volumes, problem.dilation)


def _phases(problem: ConvolutionProblem) -> strips.Phases:
    phases, cropped, stored = problem.interleaving
    return strips.Phases(*phases, *cropped, *stored)


def _sources(problem: ConvolutionProblem) -> strips.Sources:
    first, *others = problem.sources
    second = others[0].upsampling if others else Volume(1, 1, 1)
    return strips.Sources(first.channels, *first.upsampling, *second)


def _norm_settings(problem: ConvolutionProblem, cut: Cut) -> statistics.Settings:
    before, after = problem.before.norm, problem.after.norm
    shares_statistics = before is None or (before.pooled and not before.frozen)
    return statistics.Settings(
        group_size=problem.channels // before.groups if before else 1,
        pool=problem.samples if shares_statistics else 1,
        eps=before.eps if before else 0.0,
        after_eps=after.eps if after else 0.0,
        partial_pitch=cut.bands * cut.band,
    )


def _lengths(
    problem: ConvolutionProblem, cut: Cut, blocks: strips.Blocks, pitches: strips.Pitches
) -> forward.Lengths:
    partial_rows = (blocks.tile_cells + problem.samples) * blocks.plane_cells
    block = blocks.block_planes * blocks.block_tiles + FEWER_TILES
    results, is_direct = cut.tiles.tile_height * pitches.computed_pitch, cut.tiling == DIRECT
    return forward.Lengths(
        staged_length=cut.staged_rows * pitches.staged_pitch + LANES,  # Whole registers are read.
        transposed_length=pitches.staged_pitch,
        transformed_length=cut.tiling.points * pitches.point_pitch,
        products_length=0 if is_direct else block * product_pitch(cut.tiling, cut.chunk),
        computed_length=results,
        channels_length=problem.channels,
        coefficients_length=problem.samples * problem.channels if problem.before.norm else 0,
        out_channels_length=problem.out_channels,
        partials_length=partial_rows * 3 * cut.bands * cut.band if problem.measures else 0,
    )


def _constants(problem: ConvolutionProblem, cut: Cut) -> dict[str, object]:
    before, after = problem.before, problem.after
    hoisted, late = _as_compiled(
        before.expression, _parameters(before), hoists=before.norm is not None
    )
    _, finishing = _as_compiled(after.expression, _parameters(after), hoists=False)
    first, second = problem.sources[0], problem.sources[-1]
    sides = [side_for(s.channels, s.channels) if s.is_planar else 0 for s in problem.sources]
    is_depthwise = problem.kind is LayerKind.DEPTHWISE
    written = min(cut.chunk, problem.out_channels)
    return fields_of(
        forward.Constants(
            tiling=cut.tiling,
            band=cut.band,
            chunk=0 if cut.tiling == DIRECT else cut.chunk,
            is_direct=cut.tiling == DIRECT,
            is_depthwise=is_depthwise,
            streams=_streams(problem, cut),
            along_row=FilterRow(problem.filter_shape[-1], problem.stride.width)
            if is_depthwise
            else None,
        ),
        gathering.Constants(
            before=late,
            x_side=sides[0],
            x1_side=sides[1] if len(sides) > 1 else 0,
            x_tiny=is_tiny(first.channels, "float32"),
            x1_tiny=is_tiny(second.channels, "float32"),
        ),
        scattering.Constants(
            after=finishing,
            y_side=side_for(written, written) if problem.writes_planar else 0,
            y_tiny=is_tiny(written, "float32"),
            measures=problem.measures,
        ),
        statistics.Constants(normalizes=before.norm is not None, hoisted=hoisted),
    )


def _streams(problem: ConvolutionProblem, cut: Cut) -> bool:
    """Returns whether a block is one run of x and one of y, and the weights stay in the cache."""
    is_pointwise = max(*problem.filter_shape, *problem.stride, cut.phases) == 1
    has_planes = problem.writes_planar or problem.sources[0].is_planar
    is_one_run = len(problem.sources) == 1 and not has_planes and cut.chunk >= problem.out_channels
    return is_pointwise and is_one_run and cut.weights <= _FEW_WEIGHTS


def _parameters(steps: Steps) -> tuple[str, ...]:
    """Returns the operands that are the same at every position."""
    arrays = [n for n, each in steps.operands.items() if each.role in (CHANNELS, SAMPLE_CHANNELS)]
    return *steps.numbers, *arrays


@functools.lru_cache(maxsize=1024)  # Each new size of a layer asks again.
def _as_compiled(
    whole: Expression, parameters: tuple[str, ...], hoists: bool
) -> tuple[Hoisted, Expression]:
    """Returns the steps that a norm's coefficients take in and the rest, with their roundings."""
    hoisted, fusion = Hoisted(), Fusion(after=whole)
    if hoists:
        hoisted, fusion = hoist(fusion, offsets=(), coefficients=parameters, summed=())
    rounded = functools.partial(
        round_each_step, parameters=parameters, normalized_is_a_product=True
    )
    return Hoisted(*map(rounded, hoisted)), rounded(fusion.after)
