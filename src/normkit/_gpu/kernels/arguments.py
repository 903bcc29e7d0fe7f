"""Defines the named groups of arguments that several kernels take.

A launch fills each field by its name, as it fills a plain parameter. Triton passes a float in a
tuple as float32, so a float64 such as `eps` is always a parameter of its own.
"""

from typing import NamedTuple

import triton.language as tl

from normkit._gpu.kernels.tiles import Size


class Operands(NamedTuple):
    """What the expressions around a norm read and write. Only `FORMULAS` looks inside."""

    arrays: tl.tuple
    numbers: tl.tuple


class Blocks(NamedTuple):
    """The cut of a tensor among programs that take one tile each."""

    channels: Size
    positions: Size
    bands: Size
    tiles: Size  # along the positions


class Pieces(NamedTuple):
    """The cut of a tensor among programs that each sum over a piece of several tiles."""

    batch: Size
    channels: Size
    positions: Size
    bands: Size
    pieces: Size  # along the positions
    steps: Size  # the tiles in a piece
    depth: Size  # the samples in a piece


class Groups(NamedTuple):
    """Which values share a mean and a variance."""

    groups: Size
    group_size: Size
    positions: Size
    pool: Size  # the samples that share statistics
    pools: Size
