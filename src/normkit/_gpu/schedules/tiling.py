"""Chooses tiles by rule. Each tile is a variant to compile, so a few serve all shapes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from normkit._core.problem import Problem, Stage
from normkit._core.slots import ITEM_BYTES, POSITIONS

# Tiles hang over a tensor's end, so offsets turn 64-bit a little before 2**31.
NEEDS_64_BITS = 2**31 - 2**24
# A program holds at most `ON_CHIP` elements in registers, and takes `STREAMED` if it can choose.
ON_CHIP, STREAMED = 8192, 2048
# Each thread takes sixteen elements, which leaves it registers for several tiles.
_ELEMENTS_PER_WARP = 512
# A 16-bit forward pass is short of instructions before it is short of bandwidth. With this many
# elements for each warp, fewer threads repeat the work on offsets and statistics.
LEAN_WARP = 1024
# The widest load has this many bytes.
_VECTOR_BYTES = 16
# This many programs fill the largest cards several times over.
_ENOUGH_PROGRAMS = 1024
# With this many waves of them, it matters little that the last leaves a card half empty.
_WAVES = 4
# A lane adds this many terms in float32 at most.
_MOST_STEPS = 16
# A partial of the moments has five values, and should stand for this many.
_VALUES_PER_PARTIAL = 64
# A streamed tile prefers these widths, in order. A channels-last one first tries a cache line.
_COLUMNS, _LINE_BYTES = (256, 2048, 64, 16, 4), 128
# Idle lanes move no bytes. This many lanes for each element, or in all, cost little time.
_LANES_PER_ELEMENT, _FREE_LANES = 2.5, 1 << 21
# Idle lanes do take instructions, so a lean pass allows fewer.
_LEAN_LANES_PER_ELEMENT, _LEAN_FREE_LANES = 1.25, 1 << 18


class Tiling(NamedTuple):
    """The compile-time shape of a tile. Its columns are adjacent in memory."""

    rows: int
    columns: int
    planar: bool  # A planar tile's rows are channels. Otherwise they are positions.
    vector: int  # One load takes this many elements.
    skewed: bool  # A skewed tile's rows may start between two vectors.
    double: bool  # If this is true, arithmetic is in float64.
    long: bool  # If this is true, offsets have 64 bits.
    per_warp: int = _ELEMENTS_PER_WARP

    @property
    def warps(self) -> int:
        return max(self.rows * self.columns // self.per_warp, 1)


def vector_for(problem: Problem, width: int, planar: bool) -> tuple[int, int]:
    """Returns the elements in a load, and the columns that a row of `width` takes up.

    A planar row is read from the vector boundary before it. That stays inside the tensor, whose
    size the vector divides. Channels-last columns must line up, so the vector divides the row.
    """
    vector = _VECTOR_BYTES // ITEM_BYTES[problem.x.dtype]
    if not planar:
        vector = math.gcd(vector, width)
    elif problem.size % vector:
        vector = 1
    return vector, width + vector - math.gcd(vector, width)


def make_tiling(problem: Problem, rows: int, columns: int, width: int, planar: bool) -> Tiling:
    vector = vector_for(problem, width, planar)[0]
    is_double, is_long = problem.compute_dtype == "float64", problem.size >= NEEDS_64_BITS
    return Tiling(rows, columns, planar, vector, planar and vector > 1, is_double, is_long)


def aligned_tiling(
    problem: Problem, channels: int, positions: int, width: int, planar: bool
) -> Tiling:
    """Returns a tiling without skew, so that a column is one position or channel in every row."""
    rows, columns = (channels, positions) if planar else (positions, channels)
    tiling = make_tiling(problem, rows, columns, width, planar=False)
    is_narrowed = planar and tiling.vector * ITEM_BYTES[problem.x.dtype] < _VECTOR_BYTES
    return tiling._replace(planar=planar, vector=1 if is_narrowed else tiling.vector)


def needs_lean(problem: Problem, stage: Stage) -> bool:
    """Returns whether instructions are so scarce that saving some is worth more variants."""
    return stage.is_forward and ITEM_BYTES[problem.x.dtype] == 2


def lean(tile: Tiling, width: int) -> Tiling:
    """Gives a tile fewer threads, and drops its skew where rows of `width` are whole vectors."""
    if tile.vector == 1:  # Each scalar has an address of its own, which takes registers.
        return tile
    return tile._replace(skewed=tile.skewed and width % tile.vector != 0, per_warp=LEAN_WARP)


def varies_by_position(problem: Problem) -> bool:
    """Returns whether an array has a value for each position, so that tiles must have no skew."""
    arrays = *problem.inputs.values(), *problem.results.values()
    return any(array.role == POSITIONS for array in arrays)


def preferred(
    problem: Problem, choices: Sequence[int], lanes: Callable[[int], int], is_lean: bool = False
) -> int:
    """Returns the first choice that takes few enough lanes, or else the one with the fewest."""
    if is_lean:
        enough = max(problem.size * _LEAN_LANES_PER_ELEMENT, _LEAN_FREE_LANES)
    else:
        enough = max(problem.size * _LANES_PER_ELEMENT, _FREE_LANES)
    return min(choices, key=lambda choice: max(lanes(choice), enough))


def capacity(problem: Problem, elements: int) -> int:
    """Returns how many elements fit in `elements` registers. A float64 takes two."""
    return elements // 2 if problem.compute_dtype == "float64" else elements


def whole_rows(problem: Problem, width: int) -> Tiling | None:
    """Returns a tile of one or more whole planar rows, or None if a row does not fit on chip."""
    columns = next_power_of_2(vector_for(problem, width, planar=True)[1])
    if columns > capacity(problem, ON_CHIP):
        return None
    rows = max(capacity(problem, STREAMED) // columns, 1)
    return make_tiling(problem, rows, columns, width, planar=True)


class Split(NamedTuple):
    """A cut into bands of channels and tiles of positions. A reducer takes `steps` tiles."""

    tiling: Tiling
    batch: int
    channels: int
    positions: int
    bands: int
    tiles: int
    steps: int
    depth: int = 1  # A reducer takes this many samples. With several, `steps` is 1.

    @property
    def stacks(self) -> int:
        return int(cdiv(self.batch, self.depth))

    @property
    def pieces(self) -> int:
        return int(cdiv(self.tiles, self.steps))

    @property
    def partials(self) -> int:
        return self.stacks * self.channels * self.pieces

    @property
    def reducers(self) -> int:
        return self.stacks * self.bands * self.pieces

    @property
    def appliers(self) -> int:
        return self.batch * self.bands * self.tiles

    @property
    def run(self) -> int:
        """The tiles over which a program can spread the cost of its coefficients."""
        return min(max(self.appliers // (_WAVES * _ENOUGH_PROGRAMS), 1), _MOST_STEPS, self.tiles)

    @property
    def runs(self) -> int:
        return int(cdiv(self.tiles, self.run))

    def settings(self) -> dict[str, object]:
        derived = {"pieces": self.pieces, "run": self.run, "runs": self.runs}
        return {**self._asdict(), **derived, "T": self.tiling}


def split(
    problem: Problem,
    batch: int,
    channels: int,
    positions: int,
    planar: bool,
    skew: bool = True,
    is_lean: bool = False,
) -> Split:
    elements = capacity(problem, STREAMED)
    span = vector_for(problem, positions, planar)[1] if planar and skew else positions
    height, width = (channels, span) if planar else (span, channels)
    choices = [] if planar else [_LINE_BYTES // ITEM_BYTES[problem.x.dtype]]
    if is_lean:  # A planar tile of one row leaves each thread a single channel's statistics.
        choices.append(elements if planar else choices[0] // 2)
    columns = preferred(
        problem,
        [min(each, elements) for each in (*choices, *_COLUMNS)],
        lambda columns: batch * cdiv(height, elements // columns) * cdiv(width, columns) * elements,
        is_lean,
    )
    band, length = (elements // columns, columns) if planar else (columns, elements // columns)
    if planar and skew:
        tiling = make_tiling(problem, band, length, positions, planar)
    else:
        tiling = aligned_tiling(problem, band, length, positions if planar else channels, planar)
    if is_lean:
        tiling = lean(tiling, positions)
    bands, tiles = cdiv(channels, band), cdiv(span, length)
    steps = min(max(batch * bands * tiles // _ENOUGH_PROGRAMS, 1), _MOST_STEPS, tiles)
    return Split(tiling, batch, channels, positions, bands, tiles, steps)


def stacked(problem: Problem, plain: Split) -> Split:
    """Gives a reducer several pooled samples, if one is too small to be worth a partial sum."""
    _, batch, channels, positions, *_ = plain
    if batch == 1 or positions >= _VALUES_PER_PARTIAL:
        return plain
    if plain.tiles > 1 and plain.tiling.skewed:
        # A piece starts from its first tile's mean, and with skew that tile may be empty.
        plain = split(problem, batch, channels, positions, planar=True, skew=False)
    depth = min(cdiv(_VALUES_PER_PARTIAL * plain.tiles, positions), _MOST_STEPS, batch)
    return plain._replace(steps=1, depth=depth)


def merge_block(partials: int) -> int:
    """Returns how many partials a merging program reads at once. Two sizes keep variants few."""
    return 64 if partials <= 256 else 1024
