"""Says where each argument of a run stands, among the 64-bit words that a kernel receives."""

from collections.abc import Mapping
from typing import NamedTuple

from normkit._core.fusion import MOST_NUMBERS
from normkit._core.slots import GROUPS, SAMPLES
from normkit._cpu.run import COMPUTE, Kernel, Run

# The caller puts the number of threads in the first word, and kernels find the workspace there.
# A kernel sets the word `OUT_OF_RANGE` to have the run repeated in float64.
WORKSPACE, PRIVATE_BYTES, OUT_OF_RANGE, ATTEMPT, HEADER_WORDS = range(5)

# These are the values of `job.attempt`. Only the first looks for statistics that float32 cannot
# serve. The last takes only the tasks that the first has left, since the others have overwritten
# their input.
IN_FLOAT32, IN_FLOAT64, REST_IN_FLOAT64 = range(3)

NUMBER_WORDS = 2 * MOST_NUMBERS
"""These words are always kept for the numbers of two fusions, so that those move no array."""

CONTROL_ARRAYS = {
    "statistics": GROUPS,
    "gradient_means": GROUPS,
    "parts": GROUPS,
    "parts1": GROUPS,
    "lengths": SAMPLES,
}
"""Control code can read these arrays. They are float64, and null where absent."""
# These arrays have fixed places too, so that a sweep that reads no other serves every fusion.
_FIXED = *CONTROL_ARRAYS, "x", "y", "dy", "dx"


class Field(NamedTuple):
    """An argument's place. A table takes two words: an offset, then a stride per thread."""

    kind: str  # The kinds are "sweep", "int", "float", "flag", "array" and "table".
    word: int
    dtype: str = "float64"
    role: str | None = None


class ArrayKind(NamedTuple):
    name: str
    dtype: str
    role: str


class Fields(NamedTuple):
    for_control: dict[str, Field]  # These are the same for every dtype and set of arrays.
    for_sweeps: dict[str, Field]


class Variant(NamedTuple):
    """A record of all that a run's code depends on."""

    kernel: Kernel
    compute_dtype: str
    arrays: tuple[ArrayKind, ...]
    settings: tuple[tuple[str, type], ...]
    constants: tuple[tuple[str, object], ...]
    numbers: tuple[str, ...]

    @property
    def array_order(self) -> list[str]:
        return [*_FIXED, *(array.name for array in self.arrays if array.name not in _FIXED)]

    def fields(self) -> Fields:
        """Places the sweeps' addresses, settings, tables, numbers and arrays after the header."""
        common = {"out_of_range": Field("flag", OUT_OF_RANGE), "attempt": Field("int", ATTEMPT)}
        word = HEADER_WORDS
        for sweep in self.kernel.sweeps:
            common[sweep.name] = Field("sweep", word)
            word += 1
        for name, kind in self.settings:
            common[name] = Field("float" if kind is float else "int", word)
            word += 1
        for name, table in self.kernel.tables.items():
            dtype = self.compute_dtype if table.dtype == COMPUTE else table.dtype
            common[name] = Field("table", word, dtype)
            word += 2
        words = {name: word + NUMBER_WORDS + i for i, name in enumerate(self.array_order)}
        for_control = common | {name: Field("array", words[name]) for name in CONTROL_ARRAYS}
        for_control |= {f"{name}_address": Field("int", words[name]) for name in ("x", "y")}

        for_sweeps = common | {
            name: Field("float", word + i) for i, name in enumerate(self.numbers)
        }
        for array in self.arrays:
            for_sweeps[array.name] = Field("array", words[array.name], array.dtype, array.role)
        for name, table in self.kernel.tables.items():
            if table.stored_as:
                for_sweeps[name] = common[name]._replace(dtype=for_sweeps[table.stored_as].dtype)
        return Fields(for_control, for_sweeps)


def settings_of(run: Run) -> Mapping[str, float]:
    """Returns a run's settings and its boolean constants.

    Control code is built once for all variants, so it gets those constants as arguments.
    """
    flags = {name: value for name, value in run.constants.items() if isinstance(value, bool)}
    return {**run.settings, **flags}


def variant_of(run: Run) -> Variant:
    return Variant(
        run.kernel,
        run.compute_dtype,
        tuple(ArrayKind(name, array.dtype, array.role) for name, array in run.arrays.items()),
        tuple((name, type(value)) for name, value in settings_of(run).items()),
        tuple(run.constants.items()),
        tuple(run.numbers),
    )
