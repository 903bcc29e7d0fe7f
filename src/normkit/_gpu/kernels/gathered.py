"""Many weight norms in one launch. Each array is a tuple, with one entry for each weight.

The weights are sorted by tile. Tile `k` serves those from `BOUNDS[k]` up to `BOUNDS[k + 1]`, and
the programs of weight `i` start at `FIRST_PROGRAMS[i]`. A program finds its weight by comparisons,
so that a call copies no table to the card, and can be captured in a graph.
"""

from __future__ import annotations

from dataclasses import dataclass

import triton
import triton.language as tl

from normkit._gpu.kernels.slices import backward_band, forward_band
from normkit._gpu.kernels.tiles import kernel


@dataclass(frozen=True)
class Tiles:
    """No tuple, since Triton 3.7 would strip the field names from the tuples inside one."""

    tilings: tuple[object, ...]


@triton.constexpr_function
def _tile(tiles: Tiles, k: int) -> object:
    return tiles.tilings[k]


@triton.jit
def _weight_of(
    program: tl.tensor, FIRST_PROGRAMS: tl.constexpr, START: tl.constexpr, END: tl.constexpr
) -> tl.tensor:
    weight = tl.full((), START, tl.int32)
    for i in tl.static_range(START + 1, END):
        weight += (program >= FIRST_PROGRAMS[i]).to(tl.int32)
    return weight


@triton.jit
def _array(
    arrays: tl.tuple, weight: tl.tensor, START: tl.constexpr, END: tl.constexpr
) -> tl.tensor:
    found = arrays[START]
    for i in tl.static_range(START + 1, END):
        found = tl.where(weight == i, arrays[i], found)
    return found


@triton.jit
def _size(
    SIZES: tl.constexpr, weight: tl.tensor, START: tl.constexpr, END: tl.constexpr
) -> tl.tensor:
    found = tl.full((), SIZES[START], tl.int32)
    for i in tl.static_range(START + 1, END):
        found = tl.where(weight == i, SIZES[i], found)
    return found


@kernel
def forward_gathered(
    y: tl.tuple,
    x: tl.tuple,
    statistics: tl.tuple,
    gain: tl.tuple,
    p: tl.float64,
    max_norm: tl.float64,
    eps: tl.float64,
    CHANNELS: tl.constexpr,
    POSITIONS: tl.constexpr,
    FIRST_PROGRAMS: tl.constexpr,
    BOUNDS: tl.constexpr,
    TILES: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    """y = gain · x / norm, for each weight."""
    program = tl.program_id(0)
    for k in tl.static_range(len(BOUNDS) - 1):
        if (program >= FIRST_PROGRAMS[BOUNDS[k]]) & (program < FIRST_PROGRAMS[BOUNDS[k + 1]]):
            weight = _weight_of(program, FIRST_PROGRAMS, BOUNDS[k], BOUNDS[k + 1])
            forward_band(
                program - _size(FIRST_PROGRAMS, weight, BOUNDS[k], BOUNDS[k + 1]),
                _array(y, weight, BOUNDS[k], BOUNDS[k + 1]),
                _array(x, weight, BOUNDS[k], BOUNDS[k + 1]),
                _array(statistics, weight, BOUNDS[k], BOUNDS[k + 1]),
                _array(gain, weight, BOUNDS[k], BOUNDS[k + 1]),
                _size(CHANNELS, weight, BOUNDS[k], BOUNDS[k + 1]),
                _size(POSITIONS, weight, BOUNDS[k], BOUNDS[k + 1]),
                p,
                max_norm,
                eps,
                _tile(TILES, k),
                NORM,
            )


@kernel
def backward_gathered(
    dx: tl.tuple,
    dy: tl.tuple,
    x: tl.tuple,
    statistics: tl.tuple,
    gain: tl.tuple,
    dgain: tl.tuple,
    p: tl.float64,
    max_norm: tl.float64,
    eps: tl.float64,
    CHANNELS: tl.constexpr,
    POSITIONS: tl.constexpr,
    FIRST_PROGRAMS: tl.constexpr,
    BOUNDS: tl.constexpr,
    TILES: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    """dgain = Σ (dy · x) / norm and dx = (dy − x · dgain / norm) · gain / norm, for each weight."""
    program = tl.program_id(0)
    for k in tl.static_range(len(BOUNDS) - 1):
        if (program >= FIRST_PROGRAMS[BOUNDS[k]]) & (program < FIRST_PROGRAMS[BOUNDS[k + 1]]):
            weight = _weight_of(program, FIRST_PROGRAMS, BOUNDS[k], BOUNDS[k + 1])
            backward_band(
                program - _size(FIRST_PROGRAMS, weight, BOUNDS[k], BOUNDS[k + 1]),
                _array(dx, weight, BOUNDS[k], BOUNDS[k + 1]),
                _array(dy, weight, BOUNDS[k], BOUNDS[k + 1]),
                _array(x, weight, BOUNDS[k], BOUNDS[k + 1]),
                _array(statistics, weight, BOUNDS[k], BOUNDS[k + 1]),
                _array(gain, weight, BOUNDS[k], BOUNDS[k + 1]),
                _array(dgain, weight, BOUNDS[k], BOUNDS[k + 1]),
                _size(CHANNELS, weight, BOUNDS[k], BOUNDS[k + 1]),
                _size(POSITIONS, weight, BOUNDS[k], BOUNDS[k + 1]),
                p,
                max_norm,
                eps,
                _tile(TILES, k),
                NORM,
            )
