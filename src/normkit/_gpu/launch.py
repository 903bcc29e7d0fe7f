"""A GPU schedule, as plain data."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from normkit._core.problem import Operand
from normkit._gpu.formulas import TileFormulas, compiled
from normkit._gpu.kernels.tiles import Kernel

# For each thread, and for one lane of all the warps on a multiprocessor.
_REGISTERS_PER_THREAD, _REGISTERS_PER_LANE = 255, 2048


class Names(tuple[str, ...]):
    """A setting that stands for a tuple of the arrays of these names."""


class Launch(NamedTuple):
    """A kernel takes what its parameters name: `settings`, or else the arrays and tables.

    It gets None for any other name, such as that of an absent array.
    """

    kernel: Kernel
    programs: int
    warps: int
    settings: Mapping[str, object]

    def arguments(self, named: Mapping[str, object]) -> list[object]:
        def value(name: str) -> object:
            setting = self.settings.get(name, named.get(name))
            if isinstance(setting, Names):
                return tuple(named[each] for each in setting)
            return compiled(setting) if isinstance(setting, TileFormulas) else setting

        return [value(name) for name in self.kernel.arg_names]

    def options(self, backend: str) -> list[dict[str, int | bool]]:
        """For the compiler. The first that spills no register is taken, or else the last.

        Left alone, NVIDIA's assembler may spill a few values to fit one more program.
        """
        # The accuracy bound counts on (x - center) * a + b rounding only once after the difference.
        usual = {"num_warps": self.warps, "enable_fp_fusion": True}
        # Without `debug`, Triton drops the merge's assertion. With it, it would add its own.
        usual |= {"debug": True, "sanitize_overflow": False}
        roomy = usual | {"maxnreg": min(_REGISTERS_PER_THREAD, _REGISTERS_PER_LANE // self.warps)}
        return [usual, roomy] if backend == "cuda" else [usual]


class Table(NamedTuple):
    """Workspace for one call."""

    dtype: str
    length: int


class Schedule(NamedTuple):
    launches: Sequence[Launch]
    arrays: Mapping[str, Operand]
    tables: Mapping[str, Table]
