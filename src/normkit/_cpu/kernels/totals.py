"""The last steps of a backward pass: adding up partial gradients, and storing them.

`job.totals` has a plane for each array in `job.per_channel`, and then for each in `job.per_cell`.
"""

from collections.abc import Mapping
from typing import Any

from normkit._core.slots import CHANNELS
from normkit._cpu.control.entry import CELL_TOTALS
from normkit._cpu.control.inlining import inline, least
from normkit._cpu.control.job import Job
from normkit._cpu.kernels import tabulated
from normkit._cpu.kernels.blocks import band_at, row_of
from normkit._cpu.run import Table
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.operands import View

BAND = 256
"""The channels that one task takes."""

TABLES = {"totals": Table(CHANNELS), "finished": Table(CHANNELS)}


def into_totals(job: Job, terms: Mapping[str, Any], start: str) -> dict[Any, Any]:
    """The terms that have a plane, as outputs."""
    planes = enumerate(job.per_channel + job.per_cell)
    return {
        View("totals", CHANNELS, start, plane=(index, "plane")): terms[name]
        for index, name in planes
        if name in terms
    }


def _finished(at: At, names: tuple[str, ...]) -> Outputs:
    views = (View("finished", CHANNELS, plane=(index, "band")) for index in range(len(names)))
    return {f"d{name}": at[view] for name, view in zip(names, views, strict=True)}


@tabulated
def _store_channels(job: Job, at: At) -> Outputs:
    return _finished(at, job.per_channel)


@tabulated
def _store_cells(job: Job, at: At) -> Outputs:
    return _finished(at, job.per_cell)


SWEEPS = _store_channels, _store_cells


@inline
def add_up(job: Job, step: int, task: int) -> None:
    """A row has `job.parameters` sums, `job.spacing` apart."""
    size, is_per_cell = job.parameters, step == CELL_TOTALS
    bands = (size + BAND - 1) // BAND
    sample, first = task // bands, task % bands * BAND
    count, rows = least(BAND, size - first), job.cell_rows if is_per_cell else job.channel_rows
    source = job.totals + (job.channel_planes * job.plane if is_per_cell else 0)
    source = source + (sample * rows * size + first * job.spacing)
    for plane in range(job.cell_planes if is_per_cell else job.channel_planes):
        finished = job.finished + plane * BAND
        for c in range(count):
            finished[c] = 0.0
        for row in range(rows):
            sums = source + (plane * job.plane + row * job.row_pitch)
            for c in range(count):
                finished[c] += sums[c * job.spacing]
    if is_per_cell:
        _store_cells(job, row_of(count), band_at(first, sample * size + first))
    else:
        _store_channels(job, row_of(count), band_at(first, 0))
