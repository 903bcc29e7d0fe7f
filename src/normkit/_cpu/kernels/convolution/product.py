"""Emits the convolution's matrix products, whose inner loop is loads and multiply-adds alone.

    products[tile][point][k] = Σ transformed[point][tile + tap · tap_step][c] · weights[c][k]

The sum runs over taps and channels c, and `weights` is `filters[band][point][tap]`, a part of one
*panel*. A few tiles by one band of output channels stay in registers. Without a transform the
products are results, and go straight to `computed`.
"""

import itertools
from typing import NamedTuple

from llvmlite import ir

from normkit._core.winograd import DIRECT, Tiling
from normkit._cpu import target
from normkit._cpu.control.job import callable_from_control
from normkit._cpu.kernels.convolution.transforms import product_pitch
from normkit._cpu.simd import instructions
from normkit._cpu.simd.frame import Frame, end_of, loop, prefetch
from normkit._cpu.simd.functions import multiply_add
from normkit._cpu.simd.generated import LANES, LINE, Generated, Place, zeros
from normkit._cpu.simd.operands import Variable
from normkit._cpu.simd.vector import F32, I64, Vector

TILES, FEWER_TILES = 6, 4
"""The registers hold this many tiles. With both counts, any even number leaves none unused."""
MOST_REGISTERS = {"AVX-512": 4, "NEON": 3}.get(target.INSTRUCTION_SET, 2)
"""A band has up to this many registers of channels. With more, the sums would be spilled."""
UNROLL = 4
# The sum is cut into runs of about this many terms, since its rounding error grows with a run.
# A transform magnifies that error.
_TERMS, _DIRECT_TERMS = 48, 96

# A narrow band would wait for its broadcasts. So it broadcasts two terms at once, and lays their
# weights side by side. These lanes move only within 128 bits, which is quickest.
_INTO_PAIRS = [
    term * LANES + quad + half + lane
    for half, quad, lane, term in itertools.product((0, 2), range(0, LANES, 4), (0, 1), (0, 1))
]
_OUT_OF_PAIRS = [_INTO_PAIRS.index(lane) for lane in range(2 * LANES)]


class Product(NamedTuple):
    length: int  # The block has this many tiles.
    in_full_groups: int  # This many of them go in groups of `TILES`.
    first_slot: int  # The transformed tiles lie in a ring, and the block starts here.
    slots: int
    tap_step: int
    first_tap: int
    end_tap: int
    first_band: int
    end_band: int
    ahead_start: int  # Prefetches start at this address. If it is 0, they fetch the next panel.
    ahead_step: int  # Each prefetch lies this many elements past the one before.


def _multiply(frame: Frame, tiling: Tiling, band: int, chunk: int) -> None:
    builder, first_band, end_band = frame.builder, *map(frame.value, ("first_band", "end_band"))
    channels = frame.value("terms")
    run = _DIRECT_TERMS if tiling == DIRECT else _TERMS // tiling.taps // UNROLL * UNROLL
    ahead = instructions.reserve(builder, F32.as_pointer())
    builder.store(builder.inttoptr(frame.value("ahead_start"), F32.as_pointer()), ahead)

    def panel(band_index: ir.Value, point: ir.Value) -> Place:
        index = builder.add(builder.mul(band_index, I64(tiling.points)), point)
        return Place.of(frame, "filters").plus(index, frame.value("panel_pitch"))

    with (
        loop(builder, I64(0), I64(tiling.points)) as point,
        loop(builder, first_band, end_band) as band_index,
    ):
        # The weights come from far away, so the next panel is fetched while this one is used.
        following = builder.add(band_index, I64(1))
        upcoming = panel(following, point), panel(first_band, builder.add(point, I64(1)))
        has_more = builder.icmp_signed("<", following, end_band)
        with builder.if_then(builder.icmp_signed("==", frame.value("ahead_start"), I64(0))):
            builder.store(builder.select(has_more, *(each.address for each in upcoming)), ahead)
        places = _Places(
            inputs=Place.of(frame, "transformed").plus(point, frame.value("point_pitch")),
            weights=panel(band_index, point),
            products=Place.of(frame, "computed" if tiling == DIRECT else "products")
            .plus(point, chunk)
            .plus(builder.sub(band_index, first_band), band),
            product_pitch=frame.value("chunk_pitch")
            if tiling == DIRECT
            else product_pitch(tiling, chunk),
            ahead=ahead,
        )
        middle, count = frame.value("in_full_groups"), frame.value("length")
        with loop(builder, I64(0), channels, run) as start:
            stop = end_of(builder, start, run, channels)
            for first, end, size in (I64(0), middle, TILES), (middle, count, FEWER_TILES):
                with loop(builder, first, end, size) as tile:
                    tiles = [builder.add(tile, I64(index)) for index in range(size)]
                    _multiply_group(frame, places, tiles, start, stop, band)


class _Places(NamedTuple):
    inputs: Place
    weights: Place
    products: Place
    product_pitch: ir.Value | int
    ahead: ir.Value  # This variable holds the next address to prefetch.


def _multiply_group(
    frame: Frame,
    places: _Places,
    tiles: list[ir.Value],
    start: ir.Value,
    stop: ir.Value,
    band: int,
) -> None:
    """Adds the terms of the channels from `start` to `stop` to the products of a few tiles."""
    builder, columns = frame.builder, range(0, band, LANES)
    in_pairs = 2 * len(columns) <= MOST_REGISTERS and not target.IS_ARM
    registers = 2 * len(columns) if in_pairs else len(columns)
    sums = [[Variable(zeros(builder, F32)) for _ in range(registers)] for _ in tiles]
    with loop(builder, frame.value("first_tap"), frame.value("end_tap")) as tap:
        rows = [_row(frame, places.inputs, tile, tap) for tile in tiles]
        weights = places.weights.plus(tap, frame.value("terms"), band)
        with loop(builder, start, stop, UNROLL) as channel:
            ahead = Place(builder, builder.load(places.ahead))
            for _ in range(0, band, LINE):
                prefetch(builder, ahead.address, level=2)
                ahead = ahead.plus(frame.value("ahead_step"))
            builder.store(ahead.address, places.ahead)
            for step in range(0, UNROLL, 2 if in_pairs else 1):
                first = weights.plus(channel, band).plus(step * band)
                factors = [first.plus(index * LANES).load() for index in range(registers)]
                factors = _shuffled(factors, _INTO_PAIRS) if in_pairs else factors
                for row, totals in zip(rows, sums, strict=True):
                    value = broadcast(row.plus(channel), step, in_pairs)
                    for total, factor in zip(totals, factors, strict=True):
                        total.set(multiply_add(value, factor, total.get()))
    if in_pairs:
        for totals in sums:
            even, odd = _halves(_shuffled([total.get() for total in totals], _OUT_OF_PAIRS))
            totals[:] = [Variable(a + b) for a, b in zip(even, odd, strict=True)]
    results = [
        (places.products.plus(tile, places.product_pitch).plus(column), total)
        for tile, totals in zip(tiles, sums, strict=True)
        for column, total in zip(columns, totals, strict=True)
    ]
    with builder.if_then(instructions.is_nonzero(builder, start)):
        for place, total in results:
            total.set(total.get() + place.load())
    for place, total in results:
        place.store(total.get())


def _halves(registers: list[Vector]) -> tuple[list[Vector], list[Vector]]:
    return registers[: len(registers) // 2], registers[len(registers) // 2 :]


def _shuffled(registers: list[Vector], lanes: list[int]) -> list[Vector]:
    """Mixes each register of the first half with its partner in the second."""
    pairs = [Vector.stack(pair) for pair in zip(*_halves(registers), strict=True)]
    return [pair.pick(part) for part in (lanes[:LANES], lanes[LANES:]) for pair in pairs]


def broadcast(first: Place, step: int, in_pairs: bool = False) -> Vector:
    """Returns the value that lies `step` elements on, or that pair, in every lane."""
    if in_pairs:
        return first.plus(step).load(2).pick([0, 1] * (LANES // 2))
    if target.IS_ARM:  # NEON multiplies by any lane of a register, so one load serves four steps.
        return first.plus(step - step % UNROLL).load(UNROLL).pick([step % UNROLL] * LANES)
    return first.plus(step).load(1).pick([0] * LANES)


def _row(frame: Frame, inputs: Place, tile: ir.Value, tap: ir.Value) -> Place:
    """Finds a tile's channels in the ring. A tile past the block's last has no use, but a slot."""
    builder, slots = frame.builder, frame.value("slots")
    first = builder.add(frame.value("first_slot"), builder.mul(tap, frame.value("tap_step")))
    slot = builder.add(first, tile)
    # Where no ring wraps, this still keeps LLVM from adding up addresses in the inner loop.
    slot = builder.select(builder.icmp_signed("<", slot, slots), slot, builder.sub(slot, slots))
    return inputs.plus(slot, frame.value("slot_pitch"))


multiply = callable_from_control(Generated(_multiply, Product, arrays=("filters",)))
