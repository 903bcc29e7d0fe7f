"""Schedules the launches that add up partial sums."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from normkit._core.expression import Expression
from normkit._core.problem import Operand
from normkit._cpu.kernels import totals
from normkit._cpu.run import Launch
from normkit._cpu.schedules.grid import Grid, divide_up
from normkit._cpu.steps import (
    CHANNEL_TOTALS,
    POSITION_TOTALS,
    SAMPLE_CHANNEL_TOTALS,
    SUBTOTALS,
    TOTALS,
)

# A thread finds the rows that it has written in its own cache. So from this many sums, adjacent
# rows first become a few subtotals, and only those cross between cores.
_MANY_SUMS, _SUBTOTALS = 4096, 8


def with_roles(
    terms: Mapping[str, Expression], arrays: Mapping[str, Operand], roles: Collection[str]
) -> dict[str, Expression]:
    return {name: term for name, term in terms.items() if arrays[name].role in roles}


class Totals(NamedTuple):
    """The arrays that a kernel leaves as rows of partial sums."""

    per_channel: Sequence[str]
    per_sample_channel: Sequence[str]
    per_position: Sequence[str]
    grid: Grid
    channel_rows: int  # Each per-channel array has this many rows.
    sample_rows: int  # Each sample has this many rows of a per-sample-channel array.
    repeat: int = 1  # This many adjacent channels are the columns of one parameter.

    @property
    def _plane_size(self) -> int:
        rows = self.channel_rows
        if self.per_sample_channel:
            rows = max(rows, self.grid.batch * self.sample_rows)
        return rows * self.grid.channels

    @property
    def _position_plane_size(self) -> int:
        return self.grid.batch * self.grid.bands * self.grid.positions

    @property
    def _subtotal_rows(self) -> int:
        sums = len(self.per_channel) * self.channel_rows * self.grid.channels
        if sums < _MANY_SUMS or self.repeat > 1:
            return 1
        return divide_up(self.channel_rows, _SUBTOTALS)

    def launches(self, steps: int = TOTALS) -> list[Launch]:
        grid = self.grid
        bands = divide_up(grid.channels // self.repeat, totals.BAND)
        launches = []
        if self._subtotal_rows > 1 and steps & CHANNEL_TOTALS:
            launches.append(Launch(SUBTOTALS, divide_up(self.channel_rows, self._subtotal_rows)))
        if self.per_channel:
            launches.append(Launch(CHANNEL_TOTALS, bands))
        if self.per_sample_channel:
            launches.append(Launch(SAMPLE_CHANNEL_TOTALS, grid.batch * bands))
        if self.per_position:
            tasks = grid.batch * divide_up(grid.positions, totals.BAND)
            launches.append(Launch(POSITION_TOTALS, tasks))
        return [launch for launch in launches if launch.steps & (steps | SUBTOTALS)]

    def lengths(self) -> totals.Lengths:
        planes = len(self.per_channel) + len(self.per_sample_channel)
        return totals.Lengths(
            all_planes=planes * self._plane_size,
            all_position_planes=len(self.per_position) * self._position_plane_size,
            band_of_each_plane=max(planes, len(self.per_position)) * totals.BAND,
        )

    def settings(self) -> totals.Settings:
        return totals.Settings(
            parameters=self.grid.channels // self.repeat,
            spacing=self.repeat,
            row_pitch=self.grid.channels if self.repeat == 1 else 1,
            channel_rows=self.channel_rows * self.repeat,
            sample_rows=self.sample_rows,
            channel_planes=len(self.per_channel),
            sample_channel_planes=len(self.per_sample_channel),
            plane_size=self._plane_size,
            position_planes=len(self.per_position),
            position_plane_size=self._position_plane_size,
            subtotal_rows=self._subtotal_rows,
        )

    def constants(self) -> totals.Constants:
        return totals.Constants(
            tuple(self.per_channel), tuple(self.per_sample_channel), tuple(self.per_position)
        )
