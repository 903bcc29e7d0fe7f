"""A CPU schedule, as plain data. A kernel declares what it needs, and a `Run` gives it that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, Protocol

from normkit._core.problem import Operand

COMPUTE = "compute"
"""In place of a table's dtype: that of the arithmetic."""


class Sharing(Enum):
    PRIVATE = "each thread has its own"
    SHARED = "all threads see one"
    BETWEEN_LAUNCHES = "private if one task does all the steps of a block, and otherwise shared"


class Table(NamedTuple):
    """An array in the workspace."""

    along: str  # the role that says how it lies over a tile, as for a `View`
    length: str  # the field of the run's `lengths` that gives its size
    dtype: str = "float64"
    sharing: Sharing = Sharing.PRIVATE
    start: str | None = None  # the field of the block at which a tile's values start
    stride: str | None = None
    stored_as: str | None = None  # an array whose dtype sweeps use for it, which is no wider


@dataclass(frozen=True, eq=False)
class Kernel:
    """`control(job, steps, task)` finds a task's block, and calls the sweeps on it."""

    name: str
    control: Any = field(repr=False)  # made by `inline`
    sweeps: Sequence[Any] = field(repr=False)  # made by `callable_from_control`
    tables: Mapping[str, Table] = field(repr=False)
    site: type[NamedTuple] = field(repr=False)
    """The named tuple that control code gives a sweep beside the tile, usually `Block`."""


class Launch(NamedTuple):
    """The threads share out the tasks, and wait for each other at the end."""

    steps: int  # flags from `steps.py`, or 0 where the kernel has only one
    tasks: int


class Record(Protocol):
    """A named tuple that a kernel's module defines."""

    def _asdict(self) -> dict[str, Any]: ...


def fields_of(*records: Record) -> dict[str, Any]:
    """As a run holds them. A kernel reads each as `job.<field>`."""
    return {name: value for record in records for name, value in record._asdict().items()}


class Run(NamedTuple):
    """One native call."""

    kernel: Kernel
    launches: Sequence[Launch]
    size: int  # the elements, which limit the threads
    compute_dtype: str
    arrays: Mapping[str, Operand]
    settings: Mapping[str, float]  # arguments, which control code and sweeps read
    constants: Mapping[str, object]  # compiled into the sweeps; control code reads the booleans
    lengths: Mapping[str, int] = {}  # of the tables
    numbers: Mapping[str, float] = {}  # arguments that only sweeps read

    @property
    def shared(self) -> list[str]:
        """The tables that all threads see."""
        kinds = [Sharing.SHARED]
        if not self.settings.get("fused"):
            kinds.append(Sharing.BETWEEN_LAUNCHES)
        return [name for name, table in self.kernel.tables.items() if table.sharing in kinds]


Schedule = tuple[Run, ...]
