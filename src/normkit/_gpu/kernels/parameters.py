"""Weight, bias and modulation, and their gradients. An absent array is None.

`totals` holds rows of (dbias, dweight) for each channel, which a last launch adds up.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from normkit._gpu.kernels.tiles import Size, kernel, narrow, rounded


@triton.jit
def value_or(
    array: tl.tensor, index: tl.tensor, present: tl.tensor, DEFAULT: tl.constexpr, T: tl.constexpr
) -> Any:
    if array is None:
        values = tl.full(index.shape, DEFAULT, tl.float32)
    else:
        values = tl.load(array + index, present, 0.0)
    return narrow(values, T)


@triton.jit
def affine(
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    c: tl.tensor,
    cell: tl.tensor,
    present: tl.tensor,
    T: tl.constexpr,
) -> Any:
    """What multiplies the standardized input, and what is added. `cell` is (sample, channel)."""
    factor, addend = value_or(weight, c, present, 1.0, T), value_or(bias, c, present, 0.0, T)
    if scale is not None:
        gain = 1 + value_or(scale, cell, present, 0.0, T)
        factor, addend = factor * gain, addend * gain + value_or(shift, cell, present, 0.0, T)
    return factor, addend


@triton.jit
def store_totals(
    totals: tl.tensor,
    dscale: tl.tensor,
    dshift: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    sums: tl.tensor,
    products: tl.tensor,
    c: tl.tensor,
    cell: tl.tensor,
    present: tl.tensor,
    T: tl.constexpr,
) -> None:
    """From a sample's sums of the gradient, and of its product with the standardized input."""
    if scale is not None:
        factor, addend = affine(weight, bias, None, None, c, cell, present, T)
        tl.store(dshift + cell, rounded(sums, dshift), present)
        tl.store(dscale + cell, rounded(factor * products + addend * sums, dscale), present)
        gain = 1 + value_or(scale, cell, present, 0.0, T)
        sums, products = sums * gain, products * gain
    if totals is not None:
        tl.store(totals + cell * 2, sums, present)
        tl.store(totals + cell * 2 + 1, products, present)


@kernel
def sum_parameter_gradients(
    totals: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    channels: Size,
    partial_rows: Size,
    BAND: tl.constexpr,
) -> None:
    c = tl.program_id(0).to(tl.int64) * BAND + tl.arange(0, BAND)
    sums = tl.full((2 * BAND, BAND), 0.0, tl.float64)
    products = sums
    for start in range(0, partial_rows, 2 * BAND):
        row = (start + tl.arange(0, 2 * BAND)[:, None]).to(tl.int64)
        slot = totals + (row * channels + c[None, :]) * 2
        present = (row < partial_rows) & (c[None, :] < channels)
        if dbias is not None:
            sums += tl.load(slot, present, 0.0)
        products += tl.load(slot + 1, present, 0.0)
    if dbias is not None:
        tl.store(dbias + c, rounded(tl.sum(sums, 0), dbias), c < channels)
    if dweight is not None:
        tl.store(dweight + c, rounded(tl.sum(products, 0), dweight), c < channels)
