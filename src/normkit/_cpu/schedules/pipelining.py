"""Says which grids take a pipeline, and how many rows its blocks have."""

from normkit._core.slots import ITEM_BYTES
from normkit._cpu.schedules.grid import Grid
from normkit._cpu.simd import pipeline
from normkit._cpu.simd.sweeps import FOLDED_ROWS, PIPELINED_CHUNK, PIPELINED_STEP

BLOCK_BYTES = 8192
"""L1 holds a block of this size, the next one and the result, beside the parameters."""
# L2 could not hold a larger block beside the next one and the result.
_LARGEST_BLOCK = 1 << 16
# The loops for tiny rows take longest to compile, and gain nothing for fewer elements than this.
_MANY_IN_TINY_ROWS = 1 << 14


def can_pipeline(grid: Grid, compute_dtype: str, pool: int = 1) -> bool:
    """Returns whether each task has all that it sums, and a pipeline would pay."""
    is_small = grid.batch * grid.channels * grid.positions < _MANY_IN_TINY_ROWS
    if is_small and grid.layout(compute_dtype).tiny:
        return False
    return grid.fused and grid.block_size * pool <= _LARGEST_BLOCK


def rows_per_block(rows: int, width: int, compute_dtype: str, size: int = BLOCK_BYTES) -> int:
    """Returns a few rows, or else a multiple of those whose sums share a vector."""
    fitting = size // (width * ITEM_BYTES[compute_dtype])
    if 2 * fitting > FOLDED_ROWS:
        fitting = max(fitting // FOLDED_ROWS, 1) * FOLDED_ROWS
    return min(max(fitting, 1), rows)


def pipeline_constants(grid: Grid, pipelined: bool, pool: int = 1) -> pipeline.Constants:
    if not pipelined:
        return pipeline.Constants()
    width = grid.position_step if grid.planar else grid.channel_step
    has_plain_rows = width % PIPELINED_STEP == 0 and width <= PIPELINED_CHUNK
    return pipeline.Constants(pipelined=True, is_pooled=pool > 1, has_plain_rows=has_plain_rows)
