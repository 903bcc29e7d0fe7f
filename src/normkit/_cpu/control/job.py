"""Control code receives a job, which has its pointers and its sweeps."""

from typing import Any

from normkit._cpu.control.inlining import stand_in

Job = Any
"""In control code, `job.name` is a table, an array or a setting. A formula gets the constants."""

Pointer = Any
"""`pointer + n` moves by elements, indexing reads and writes float64, and null is false."""


def callable_from_control(sweep: Any) -> Any:
    """`name(job, tile, site)` calls the variant's sweep, unless it has nothing to do."""
    found = stand_in(sweep.name, sweep)
    found.name, found.prepare = sweep.name, sweep.prepare
    return found
