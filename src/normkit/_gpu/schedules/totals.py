"""The launch that adds up partial sums."""

from collections.abc import Mapping
from typing import NamedTuple

from triton import cdiv

from normkit._gpu.kernels.totals import add_up
from normkit._gpu.launch import Launch, Names

# The rows and columns that a program reads at once. So few sums cannot fill a card,
# so their programs take one sector of many rows, and finish in few rounds.
_FEW_SUMS = 8192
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
    """`sums` has, for each table, the array that gets its sums."""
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
