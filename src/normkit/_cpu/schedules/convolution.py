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
from normkit._core.problem import Moments, Operand
from normkit._core.slots import CHANNELS, ELEMENTS, SAMPLE_CHANNELS
from normkit._core.winograd import DIRECT, Tiling
from normkit._cpu.kernels.convolution import (
    filters,
    forward,
    gathering,
    norms,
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


def places_of(cut: Cut) -> filters.Places:
    phases = cut.problem.interleaving.phases
    whole = Volume(*map(operator.mul, as_volume(cut.problem.filter_shape, 1), phases))
    return filters.Places(math.prod(whole), whole.height, whole.width, cut.places)


def piece_for(places: filters.Places) -> int:
    """Returns the count of input channels whose weights one task transposes."""
    return max(_WEIGHTS_PER_PIECE // places.filter_size, 1)


def side_for_weights(cut: Cut) -> int:
    problem, size = cut.problem, places_of(cut).filter_size
    adjacent = size if problem.swaps_channels else size * problem.filter_channels
    return side_for(min(cut.band, problem.out_channels), adjacent)


def schedule_filters(problem: ConvolutionProblem, tiling: Tiling) -> Schedule:
    cut = cut_for(problem, tiling)
    y, has_gain = _filters_of(cut), "gain" in problem.weights
    places, is_direct = places_of(cut), tiling == DIRECT
    size, piece = places.filter_size, piece_for(places)
    settings = filters.Settings(
        channels=problem.filter_channels,
        padded_channels=problem.filter_channels if is_direct else cut.terms,
        piece=piece,
        out_channels=problem.out_channels,
        bands=cut.bands,
        band_width=cut.band,
        terms=cut.terms,
        panel_pitch=cut.panel_pitch,
        band_pitch=tiling.points * cut.panel_pitch,
    )
    is_short = problem.swaps_channels and size < LANES
    constants = filters.Constants(
        tiling=tiling,
        band=cut.band,
        weights_per_filter=1 if is_direct else size,
        is_direct=is_direct,
        swaps_channels=problem.swaps_channels,
        has_gain=has_gain,
        square_side=0 if is_short else side_for_weights(cut),
        short_size=size if is_short else 0,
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
        settings=fields_of(settings, places, _phases(problem)),
        constants=fields_of(constants),
        lengths=fields_of(filters.Lengths(piece * size * cut.band, cut.bands * cut.band)),
    )
    return (run,)


def schedule_convolution(problem: ConvolutionProblem, tiling: Tiling, threads: int) -> Schedule:
    cut = cut_for(problem, tiling)
    blocks, after = cut.blocks(threads), problem.after.norm
    before = norm_settings(problem.before.norm, problem.samples, problem.channels)
    launches = [Launch(CONVOLVE, blocks.tile_parts * blocks.plane_parts * blocks.band_parts)]
    if problem.before.norm or problem.after.norm:
        launches.insert(0, Launch(PREPARE, problem.samples // before.pool))
    arrays = {"filters": _filters_of(cut), "y": problem.result}
    if problem.before.needs_moments:
        for name, source in zip(MOMENTS, problem.sources, strict=False):
            arrays[name] = moments_operand(problem.samples, source.channels)
    if problem.statistics is not None:
        arrays["statistics"] = problem.statistics
        launches.append(Launch(MERGE, problem.samples))
    pitches = cut.pitches(blocks)
    run = Run(
        forward.KERNEL,
        launches,
        size=work_of(cut),
        compute_dtype="float32",
        arrays=arrays | dict(problem.inputs),
        settings=geometry_of(cut)
        | fields_of(
            blocks, pitches, before, _partials(cut), forward.Settings(after.eps if after else 0.0)
        ),
        constants=_constants(problem, cut),
        lengths=fields_of(*_lengths(problem, cut, blocks, pitches)),
        numbers={**problem.before.numbers, **problem.after.numbers},
    )
    return (run,)


def work_of(cut: Cut) -> int:
    """Returns the count of elements on which a norm would take as long."""
    return cut.products // _PRODUCTS_PER_ELEMENT + math.prod(cut.problem.result.shape)


def geometry_of(cut: Cut) -> dict[str, float]:
    return fields_of(_sizes(cut.problem), _phases(cut.problem), _sources(cut.problem), cut.tiles)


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


def norm_settings(norm: Moments | None, samples: int, channels: int) -> norms.Settings:
    if norm is None:
        return norms.Settings(group_size=1, pool=samples, eps=0.0)
    pool = samples if norm.pooled and not norm.frozen else 1
    return norms.Settings(channels // norm.groups, pool, norm.eps)


def _partials(cut: Cut) -> statistics.Settings:
    kinds = 3 if cut.problem.measures else len(cut.problem.after.sums)
    return statistics.Settings(kinds, cut.bands * cut.band)


def gathering_lengths(cut: Cut, staged_pitch: int, point_pitch: int) -> gathering.Lengths:
    return gathering.Lengths(
        staged_length=cut.staged_rows * staged_pitch + LANES,  # Whole registers are read.
        transposed_length=staged_pitch,
        transformed_length=cut.tiling.points * point_pitch,
    )


def gathering_constants(problem: ConvolutionProblem, most_channels: int) -> gathering.Constants:
    """`most_channels` are staged at once."""
    before = problem.before
    _, late = _as_compiled(before.expression, _parameters(before), hoists=before.norm is not None)
    widths = [min(source.channels, most_channels) for source in problem.sources]
    sides = [
        side_for(width, width) if source.is_planar else 0
        for source, width in zip(problem.sources, widths, strict=True)
    ]
    return gathering.Constants(
        before=late,
        x_side=sides[0],
        x1_side=sides[1] if len(sides) > 1 else 0,
        x_tiny=is_tiny(widths[0], "float32"),
        x1_tiny=is_tiny(widths[-1], "float32"),
    )


def _lengths(
    problem: ConvolutionProblem, cut: Cut, blocks: strips.Blocks, pitches: strips.Pitches
) -> tuple[gathering.Lengths, forward.Lengths]:
    partial_rows = (blocks.tile_cells + problem.samples) * blocks.plane_cells
    block = blocks.block_planes * blocks.block_tiles + FEWER_TILES
    results, is_direct = cut.tiles.tile_height * pitches.computed_pitch, cut.tiling == DIRECT
    return gathering_lengths(cut, pitches.staged_pitch, pitches.point_pitch), forward.Lengths(
        products_length=0 if is_direct else block * product_pitch(cut.tiling, cut.chunk),
        computed_length=results,
        channels_length=problem.channels,
        coefficients_length=problem.samples * problem.channels if problem.before.norm else 0,
        out_channels_length=problem.out_channels,
        partials_length=partial_rows * math.prod(_partials(cut)),
    )


def _constants(problem: ConvolutionProblem, cut: Cut) -> dict[str, object]:
    before, after = problem.before, problem.after
    hoisted, _ = _as_compiled(
        before.expression, _parameters(before), hoists=before.norm is not None
    )
    finishing, *sums = (
        _as_compiled(each, _parameters(after), hoists=False)[1]
        for each in (after.expression, *after.sums)
    )
    is_depthwise = problem.kind is LayerKind.DEPTHWISE
    written = min(cut.chunk, problem.out_channels)
    return fields_of(
        forward.Constants(
            normalizes=before.norm is not None,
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
        gathering_constants(problem, problem.channels),
        scattering.Constants(
            after=finishing,
            sums=tuple(sums),
            y_side=side_for(written, written) if problem.writes_planar else 0,
            y_tiny=is_tiny(written, "float32"),
            measures=problem.measures,
        ),
        norms.Constants(hoisted),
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
