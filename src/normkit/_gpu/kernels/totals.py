"""The last launch of a backward pass: it adds up partial gradients."""

from __future__ import annotations

import triton.language as tl

from normkit._gpu.kernels.tiles import Size, kernel, rounded


@kernel
def add_up(
    tables: tl.tuple,
    gradients: tl.tuple,
    first_plane: Size,
    plane: Size,
    channels: Size,
    partial_rows: Size,
    BAND: tl.constexpr,
) -> None:
    """The one table has a plane of (samples, partial rows, channels) for each gradient."""
    program, bands = tl.program_id(0).to(tl.int64), (channels + BAND - 1) // BAND
    sample, c = program // bands, program % bands * BAND + tl.arange(0, BAND)
    for index in tl.static_range(len(gradients)):
        first = tables[0] + (first_plane + index).to(tl.int64) * plane
        sums = tl.full((2 * BAND, BAND), 0.0, tl.float64)
        for start in range(0, partial_rows, 2 * BAND):
            row = start + tl.arange(0, 2 * BAND)[:, None]
            present = (row < partial_rows) & (c[None, :] < channels)
            slot = (sample * partial_rows + row) * channels + c[None, :]
            sums += tl.load(first + slot, present, 0.0)
        total = rounded(tl.sum(sums, 0), gradients[index])
        tl.store(gradients[index] + sample * channels + c, total, c < channels)
