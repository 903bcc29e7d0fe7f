"""Adds up partial sums, in the last launch of a backward pass or of a sum."""

from __future__ import annotations

import triton.language as tl

from normkit._gpu.kernels.tiles import Size, kernel, store_line


@kernel
def add_up(
    tables: tl.tuple,
    results: tl.tuple,
    rows: Size,
    columns: Size,
    ROWS: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """Computes result[sample, column] = Σ table[sample, row, column] for each table."""
    program, bands = (tl.program_id(0) // len(results)).to(tl.int64), (columns + BAND - 1) // BAND
    sample, column = program // bands, program % bands * BAND + tl.arange(0, BAND)
    for index in tl.static_range(len(results)):
        if tl.program_id(0) % len(results) == index:
            sums = tl.full((ROWS, BAND), 0.0, tl.float64)
            for start in range(0, rows, ROWS):
                row = start + tl.arange(0, ROWS)[:, None]
                present = (row < rows) & (column[None, :] < columns)
                slot = (sample * rows + row) * columns + column[None, :]
                sums += tl.load(tables[index] + slot, present, 0.0)
            store_line(results[index], sample * columns + column, column < columns, tl.sum(sums, 0))
