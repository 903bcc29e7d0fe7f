"""A CPU schedule, as plain data."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from normkit._core.problem import Operand

COMPUTE = "compute"
"""In place of a table's dtype: that of the arithmetic."""


class Table(NamedTuple):
    """Workspace. `along` and `start` say how it lies over a tile, as for a `View`."""

    along: str
    dtype: str = "float64"
    start: str | None = None
    stride: str | None = None
    stored_as: str | None = None  # an array whose dtype sweeps use for it, which is no wider


@dataclass(frozen=True, eq=False)
class Kernel:
    """`control(job, step, task)` finds a task's block, and calls the sweeps on it."""

    control: Any = field(repr=False)
    sweeps: Sequence[Any] = field(repr=False)
    tables: Mapping[str, Table] = field(repr=False)
    site: Any = field(repr=False)  # the class of what control code gives a sweep beside the tile
    name: str = field(init=False)

    def __post_init__(self) -> None:
        module = self.control.__wrapped__.__module__.rpartition(".")[2]
        object.__setattr__(self, "name", f"{module}.{self.control.__name__}")


class Run(NamedTuple):
    """One native call."""

    kernel: Kernel
    launches: Sequence[tuple[int, int]]  # a step, and its number of tasks
    size: int  # the elements, which limit the threads
    compute_dtype: str
    arrays: Mapping[str, Operand]
    lengths: Mapping[str, int]  # of the tables that it uses
    shared: Collection[str]  # the tables that all threads see; each has its own of the others
    settings: Mapping[str, float]  # arguments, which control code and sweeps read
    constants: Mapping[str, Any]  # select the sweeps' variants; control code reads the booleans
    numbers: Mapping[str, float] = {}  # arguments that only sweeps read


Schedule = tuple[Run, ...]
