"""A CPU schedule, as plain data. A kernel declares what it needs, and a `Run` gives it that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, Protocol

from normkit._core.problem import Operand

COMPUTE = "compute"
"""A table with this for its dtype takes the dtype of the arithmetic."""


class Sharing(Enum):
    PRIVATE = "each thread has its own"
    SHARED = "all threads see one"
    BETWEEN_LAUNCHES = "private if one task does all the steps of a block, and otherwise shared"


class Table(NamedTuple):
    """An array in the workspace."""

    along: str  # This role says how the table lies over a tile, as for a `View`.
    length: str  # This field of the run's `lengths` gives the table's size.
    dtype: str = "float64"
    sharing: Sharing = Sharing.PRIVATE
    start: str | None = None  # This field of the block says where a tile's values start.
    stride: str | None = None
    stored_as: str | None = None  # Sweeps use this array's dtype, which is no wider, for the table.


@dataclass(frozen=True, eq=False)
class Kernel:
    """`control(job, steps, task)` finds a task's block, and calls the sweeps on it."""

    name: str
    control: Any = field(repr=False)  # `inline` makes this function.
    sweeps: Sequence[Any] = field(repr=False)  # `callable_from_control` makes each sweep.
    tables: Mapping[str, Table] = field(repr=False)
    site: type[NamedTuple] = field(repr=False)
    """Control code gives a sweep this named tuple, usually `Block`, beside the tile."""
    widens: bool = field(default=True, repr=False)
    """A run that is out of range is repeated in float64. If this is false, it raises instead."""


class Launch(NamedTuple):
    """The threads share out the tasks, and wait for each other at the end."""

    steps: int  # These are flags from `steps.py`, or 0 where the kernel has only one step.
    tasks: int


class Record(Protocol):
    """A named tuple that a kernel's module defines."""

    def _asdict(self) -> dict[str, Any]: ...


def fields_of(*records: Record) -> dict[str, Any]:
    """Merges the records' fields into one dict for a run. A kernel reads each as `job.<field>`."""
    return {name: value for record in records for name, value in record._asdict().items()}


class Run(NamedTuple):
    """A run is one native call, which goes through all its launches."""

    kernel: Kernel
    launches: Sequence[Launch]
    size: int  # This count of elements limits the threads.
    compute_dtype: str
    arrays: Mapping[str, Operand]
    settings: Mapping[str, float]  # Control code and sweeps both read these arguments.
    constants: Mapping[str, object]  # Sweeps are compiled for these. Control code reads booleans.
    lengths: Mapping[str, int] = {}  # Each table names its size among these.
    numbers: Mapping[str, float] = {}  # Only sweeps read these arguments.

    @property
    def shared(self) -> list[str]:
        """The tables that all threads see."""
        kinds = [Sharing.SHARED]
        if not self.settings.get("fused"):
            kinds.append(Sharing.BETWEEN_LAUNCHES)
        return [name for name, table in self.kernel.tables.items() if table.sharing in kinds]


Schedule = tuple[Run, ...]
