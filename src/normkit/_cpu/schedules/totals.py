"""The launches that add up partial gradients."""

from collections.abc import Sequence
from typing import NamedTuple

from normkit._cpu.control.entry import CELL_TOTALS, CHANNEL_TOTALS
from normkit._cpu.kernels.totals import BAND
from normkit._cpu.schedules.grid import divide_up


class Totals(NamedTuple):
    per_channel: Sequence[str]
    per_cell: Sequence[str]
    channels: int
    rows: int  # for each array per channel
    samples: int
    cell_rows: int  # for each sample of an array per cell
    repeat: int = 1  # the adjacent channels that are one parameter's columns

    @property
    def _plane(self) -> int:
        return max(self.rows, self.samples * self.cell_rows * bool(self.per_cell)) * self.channels

    def launches(self, steps: int = CHANNEL_TOTALS | CELL_TOTALS) -> list[tuple[int, int]]:
        bands = divide_up(self.channels // self.repeat, BAND)
        every = (
            (CHANNEL_TOTALS, self.per_channel, bands),
            (CELL_TOTALS, self.per_cell, self.samples * bands),
        )
        return [(step, tasks) for step, names, tasks in every if names and step & steps]

    def lengths(self) -> dict[str, int]:
        planes = len(self.per_channel) + len(self.per_cell)
        return {"totals": planes * self._plane, "finished": planes * BAND}

    def settings(self) -> dict[str, int]:
        return {
            "parameters": self.channels // self.repeat,
            "spacing": self.repeat,
            "row_pitch": self.channels if self.repeat == 1 else 1,
            "channel_rows": self.rows * self.repeat,
            "cell_rows": self.cell_rows,
            "channel_planes": len(self.per_channel),
            "cell_planes": len(self.per_cell),
            "plane": self._plane,
            "band": BAND,
        }

    def constants(self) -> dict[str, tuple[str, ...]]:
        return {"per_channel": tuple(self.per_channel), "per_cell": tuple(self.per_cell)}
