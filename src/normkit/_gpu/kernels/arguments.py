"""Defines the named groups of arguments that several kernels take.

A launch fills each field by its name, as it fills a plain parameter. Triton passes a float in a
tuple as float32, so a float64 such as `eps` is always a parameter of its own.
"""

from typing import NamedTuple

import triton.language as tl

from normkit._gpu.kernels.tiles import Size


class Operands(NamedTuple):
    """The arguments that the expressions around a norm use. Only `FORMULAS` looks inside."""

    arrays: tl.tuple
    numbers: tl.tuple


class Blocks(NamedTuple):
    """The cut of a tensor among programs that take one tile each."""

    channels: Size
    positions: Size
    bands: Size
    tiles: Size  # The positions are cut into this many tiles.


class Pieces(NamedTuple):
    """The cut of a tensor among programs that each sum over a piece of several tiles."""

    batch: Size
    channels: Size
    positions: Size
    bands: Size
    pieces: Size  # The positions are cut into this many pieces.
    steps: Size  # A piece has this many tiles.
    depth: Size  # A piece has this many samples.


class Groups(NamedTuple):
    """The sizes of the groups of values that share a mean and a variance."""

    groups: Size
    group_size: Size
    positions: Size
    pool: Size  # This many samples share statistics.
    pools: Size
