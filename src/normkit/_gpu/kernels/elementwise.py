"""Maps and sums, forward and backward: expressions without a statistic."""

from __future__ import annotations

import triton.language as tl

from normkit._gpu.kernels.tiles import Point, Size, band_site, kernel, load, locate


@kernel
def evaluate(
    x: tl.tensor,
    arrays: tl.tuple,
    numbers: tl.tuple,
    channels: Size,
    positions: Size,
    bands: Size,
    pieces: Size,
    steps: Size,
    T: tl.constexpr,
    FORMULAS: tl.constexpr,
) -> None:
    """Stores each output that has elements. Any other gets a partial sum of `steps` tiles."""
    sample, band, piece = locate(bands, pieces, T)
    links, home = (arrays, numbers), band_site(sample, band, piece, channels, positions, T)
    sums = FORMULAS("no_sums", 0, 0, links, home, T)
    for step in range(steps):
        site = band_site(sample, band, piece * steps + step, channels, positions, T)
        values = load(x, site.tile, T)
        point = Point(values, values, values, site.tile.valid)  # Only the first value is read.
        sums = FORMULAS("early", point, sums, links, site, T)[1]
    row = (sample * pieces + piece).to(tl.int64) * channels
    FORMULAS("store_sums", sums, row, links, home, T)
