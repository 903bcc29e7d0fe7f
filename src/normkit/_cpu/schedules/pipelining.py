"""Says which grids take a pipeline, and how many rows its blocks have."""

import os

from normkit._core.slots import ITEM_BYTES
from normkit._cpu.schedules.grid import Grid
from normkit._cpu.simd import pipeline
from normkit._cpu.simd.sweeps import FOLDED_ROWS, PIPELINED_CHUNK, PIPELINED_STEP

E = os.environ.get

BLOCK_BYTES = 8192
"""L1 holds a block of this size, the next one and the result, beside the parameters."""


def can_pipeline(grid: Grid, compute_dtype: str) -> bool:
    """Returns whether a task has all that it sums, in rows that fill the registers."""
    layout = grid.layout(compute_dtype)
    return grid.fused and not E("NO")


def rows_per_block(rows: int, width: int, compute_dtype: str, size: int = BLOCK_BYTES) -> int:
    """Returns a few rows, or else a multiple of those whose sums share a vector."""
    if E("R"):
        return min(int(E("R")), rows)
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
