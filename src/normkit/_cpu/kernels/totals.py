"""Adds up rows of partial sums and stores the totals, as the last steps of a kernel that sums.

Tasks leave such rows in the table `totals`. It has a plane of them for each array in
`job.per_channel`, and then one for each in `job.per_sample_channel`. `position_totals` has a plane
for each array in `job.per_position`, with a row for each band of each sample.
"""

from collections.abc import Mapping
from typing import NamedTuple

from normkit._core.expression import Expression
from normkit._core.slots import CHANNELS, POSITIONS
from normkit._cpu.control.inlining import inline, least, quotient
from normkit._cpu.control.job import Job, Pointer
from normkit._cpu.kernels import tabulated
from normkit._cpu.kernels.blocks import band_at, positions_at, row_of
from normkit._cpu.run import Sharing, Table
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.operands import View
from normkit._cpu.simd.vector import Vector
from normkit._cpu.steps import CHANNEL_TOTALS, POSITION_TOTALS, SUBTOTALS

BAND = 128
"""One task finishes this many sums."""

Terms = tuple[tuple[str, Expression], ...]
"""Terms name the arrays that a sweep writes or sums, each with its expression."""


class Settings(NamedTuple):
    parameters: int  # A row has this many sums.
    spacing: int  # Two sums in a row lie this far apart.
    row_pitch: int
    channel_rows: int  # The plane of a per-channel array has this many rows.
    sample_rows: int  # Each sample has this many rows in the plane of a per-sample-channel array.
    channel_planes: int
    sample_channel_planes: int
    plane_size: int
    position_planes: int
    position_plane_size: int
    subtotal_rows: int  # A subtotal takes the place of the first of this many rows.
    band: int = BAND


class Constants(NamedTuple):
    per_channel: tuple[str, ...]
    per_sample_channel: tuple[str, ...]
    per_position: tuple[str, ...]


class Lengths(NamedTuple):
    all_planes: int
    all_position_planes: int
    band_of_each_plane: int


TABLES = {
    "totals": Table(CHANNELS, "all_planes", sharing=Sharing.SHARED),
    "position_totals": Table(POSITIONS, "all_position_planes", sharing=Sharing.SHARED),
    "finished": Table(CHANNELS, "band_of_each_plane"),
}


def routed(job: Job, values: Mapping[str, Vector | float], start: str) -> Outputs:
    """Returns values as a sweep's outputs. An array that has a plane gets its value there."""
    places: dict[str, View] = {}
    for index, name in enumerate(job.per_channel + job.per_sample_channel):
        places[name] = View("totals", CHANNELS, start, plane=(index, "plane_size"))
    for index, name in enumerate(job.per_position):
        plane = index, "position_plane_size"
        places[name] = View("position_totals", POSITIONS, "band_position_index", plane=plane)
    return {places.get(name, name): value for name, value in values.items()}


def _finished(at: At, names: tuple[str, ...]) -> Outputs:
    return {
        name: at[View("finished", CHANNELS, plane=(index, "band"))]
        for index, name in enumerate(names)
    }


@tabulated
def _store_channels(job: Job, at: At) -> Outputs:
    return _finished(at, job.per_channel)


@tabulated
def _store_sample_channels(job: Job, at: At) -> Outputs:
    return _finished(at, job.per_sample_channel)


@tabulated
def _store_positions(job: Job, at: At) -> Outputs:
    return _finished(at, job.per_position)


SWEEPS = _store_channels, _store_sample_channels, _store_positions


@inline
def _add_subtotal(job: Job, task: int) -> None:
    first = task * job.subtotal_rows
    for plane in range(job.channel_planes):
        subtotal = job.totals + (plane * job.plane_size + first * job.channels)
        for row in range(1, least(job.subtotal_rows, job.channel_rows - first)):
            sums = subtotal + row * job.channels
            for c in range(job.channels):
                subtotal[c] += sums[c]


@inline
def add_up(job: Job, steps: int, task: int) -> None:
    """Finishes `BAND` sums of every plane of one role, in one sample."""
    if steps == SUBTOTALS:
        _add_subtotal(job, task)
        return
    length = job.positions if steps == POSITION_TOTALS else job.parameters
    bands = (length + BAND - 1) // BAND
    sample = task // bands
    first = task % bands * BAND
    count = least(BAND, length - first)
    source: Pointer = job.totals
    plane_size, pitch, spacing = job.plane_size, job.row_pitch, job.spacing
    if steps == CHANNEL_TOTALS:
        planes, pitch = job.channel_planes, pitch * job.subtotal_rows
        rows = quotient(job.channel_rows + job.subtotal_rows - 1, job.subtotal_rows)
    elif steps == POSITION_TOTALS:
        source, planes, rows = job.position_totals, job.position_planes, job.bands
        plane_size, pitch, spacing = job.position_plane_size, length, 1
    else:
        source = source + job.channel_planes * plane_size
        planes, rows = job.sample_channel_planes, job.sample_rows
    source = source + (sample * rows * length + first * spacing)
    for plane in range(planes):
        finished = job.finished + plane * BAND
        for c in range(count):
            finished[c] = 0.0
        for row in range(rows):
            sums = source + (plane * plane_size + row * pitch)
            for c in range(count):
                finished[c] += sums[c * spacing]
    if steps == CHANNEL_TOTALS:
        _store_channels(job, row_of(count), band_at(first, 0))
    elif steps == POSITION_TOTALS:
        _store_positions(job, row_of(count), positions_at(sample * length + first))
    else:
        _store_sample_channels(job, row_of(count), band_at(first, sample * length + first))
