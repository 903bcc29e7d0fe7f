"""Evaluates maps and sums, forward and backward. They are expressions without a statistic."""

from __future__ import annotations

import triton.language as tl

from normkit._gpu.kernels.arguments import Operands, Pieces
from normkit._gpu.kernels.tiles import Point, band_site, kernel, load, locate


@kernel
def evaluate(
    x: tl.tensor, operands: Operands, cut: Pieces, T: tl.constexpr, FORMULAS: tl.constexpr
) -> None:
    """Stores each output that has elements. Any other gets a partial sum of `steps` tiles."""
    channels, positions = cut.channels, cut.positions
    sample, band, piece = locate(cut.bands, cut.pieces, T)
    home = band_site(sample, band, piece, channels, positions, T)
    sums = FORMULAS("no_sums", 0, 0, operands, home, T)
    for step in range(cut.steps):
        site = band_site(sample, band, piece * cut.steps + step, channels, positions, T)
        values = load(x, site.tile, T)
        point = Point(values, values, values, site.tile.valid)  # Only the first value is read.
        sums = FORMULAS("early", point, sums, operands, site, T)[1]
    row = (sample * cut.pieces + piece).to(tl.int64) * channels
    FORMULAS("store_sums", sums, row, operands, home, T)
