"""Schedules the launch that adds up partial sums."""

from collections.abc import Mapping
from typing import NamedTuple

from triton import cdiv

from normkit._gpu.kernels.totals import add_up
from normkit._gpu.launch import Launch, Names

# So few sums cannot fill a card, so their programs take tall tiles and finish in few rounds.
_FEW_SUMS = 8192
# A program reads this many rows and columns at once. A tall tile is one sector wide.
_TALL, _WIDE = (256, 8), (32, 16)


class Partials(NamedTuple):
    """The shape of a table, whose rows are to be added up."""

    samples: int
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.samples * self.rows * self.columns


def adding_up(sums: Mapping[str, str], layout: Partials) -> Launch:
    """Returns the launch for some tables. `sums` maps each to the array that gets its sums."""
    rows, band = _TALL if layout.samples * layout.columns <= _FEW_SUMS else _WIDE
    settings = {
        "tables": Names(sums),
        "results": Names(sums.values()),
        "rows": layout.rows,
        "columns": layout.columns,
        "ROWS": rows,
        "BAND": band,
    }
    return Launch(add_up, len(sums) * layout.samples * cdiv(layout.columns, band), 4, settings)
