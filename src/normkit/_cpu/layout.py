"""Where each argument of a run stands, among the 64-bit words that a kernel receives."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from normkit._core.slots import GROUPS, SAMPLES
from normkit._cpu.run import COMPUTE, Kernel, Run

# The caller puts the number of threads in the first word, and kernels find the workspace there.
WORKSPACE, PRIVATE_BYTES, HEADER_WORDS = range(3)

NUMBER_WORDS = 1
"""Kept for the chain's numbers, so that their presence moves no array."""

CONTROL_ARRAYS = {"statistics": GROUPS, "slopes": GROUPS, "parts": GROUPS, "lengths": SAMPLES}
"""The arrays that control code can read. They are float64, and null where absent."""
# These have fixed places too, so that a sweep that reads no other serves every chain.
_FIXED = *CONTROL_ARRAYS, "x", "y", "dy", "dx"


class Field(NamedTuple):
    kind: str  # "sweep", "int", "float", "array", or "table": an offset, then a stride per thread
    word: int
    dtype: str = "float64"
    role: str | None = None


class Variant(NamedTuple):
    """All that a run's code depends on."""

    kernel: Kernel
    compute_dtype: str
    arrays: tuple[tuple[str, str, str], ...]  # name, dtype and role
    settings: tuple[tuple[str, type], ...]
    constants: tuple[tuple[str, Any], ...]
    numbers: tuple[str, ...]

    @property
    def array_order(self) -> list[str]:
        return [*_FIXED, *(name for name, _, _ in self.arrays if name not in _FIXED)]

    def fields(self) -> tuple[dict[str, Field], dict[str, Field]]:
        """Those that control code sees, and those that sweeps do."""
        fields, word = {}, HEADER_WORDS
        kinds = {sweep.name: "sweep" for sweep in self.kernel.sweeps}
        kinds |= {name: "float" if kind is float else "int" for name, kind in self.settings}
        for name, kind in kinds.items():
            fields[name], word = Field(kind, word), word + 1
        for name, table in self.kernel.tables.items():
            dtype = self.compute_dtype if table.dtype == COMPUTE else table.dtype
            fields[name], word = Field("table", word, dtype), word + 2
        numbers = {name: Field("float", word + i) for i, name in enumerate(self.numbers)}
        words = {name: word + NUMBER_WORDS + i for i, name in enumerate(self.array_order)}
        control = fields | {name: Field("array", words[name]) for name in CONTROL_ARRAYS}
        fields |= {name: Field("array", words[name], *rest) for name, *rest in self.arrays}
        for name, table in self.kernel.tables.items():
            if table.stored_as:
                fields[name] = fields[name]._replace(dtype=fields[table.stored_as].dtype)
        return control, fields | numbers


def settings_of(run: Run) -> Mapping[str, float]:
    flags = {name: value for name, value in run.constants.items() if isinstance(value, bool)}
    return {**run.settings, **flags}


def variant_of(run: Run) -> Variant:
    return Variant(
        run.kernel,
        run.compute_dtype,
        tuple((name, array.dtype, array.role) for name, array in run.arrays.items()),
        tuple((name, type(value)) for name, value in settings_of(run).items()),
        tuple(run.constants.items()),
        tuple(run.numbers),
    )
