"""Describes a GPU schedule as plain data."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from normkit._core.problem import Operand
from normkit._gpu.formulas import TileFormulas, compiled
from normkit._gpu.kernels.tiles import Kernel

# A thread has at most 255 registers, and one lane of all a multiprocessor's warps has 2,048.
_REGISTERS_PER_THREAD, _REGISTERS_PER_LANE = 255, 2048


class Names(tuple[str, ...]):
    """A setting that stands for a tuple of the arrays of these names."""


class Launch(NamedTuple):
    """A kernel takes what its parameters name: `settings`, or else the arrays and tables.

    It gets None for any other name, such as that of an absent array. A parameter that is annotated
    with a `NamedTuple` is a group, and each of its fields is filled in the same way.
    """

    kernel: Kernel
    programs: int
    warps: int
    settings: Mapping[str, Any]

    @property
    def names(self) -> list[str]:
        """The kernel's parameters, with each group's fields in the group's place."""
        groups = _groups(self.kernel).items()
        return [each for name, group in groups for each in (group._fields if group else [name])]

    def arguments(self, named: Mapping[str, object], for_compiler: bool = False) -> list[object]:
        """Returns the kernel's arguments. The compiler gets stand-ins for the sizes.

        Triton compiles a variant for an integer that is 1 or a multiple of 16, and inside a tuple
        it ignores `do_not_specialize`. A stand-in is neither, and has the size's integer type.
        """

        def value(name: str) -> object:
            setting = self.settings.get(name, named.get(name))
            if isinstance(setting, Names):
                return tuple(named[each] for each in setting)
            if for_compiler and type(setting) is int and not name.isupper():
                return setting | 3
            return compiled(setting) if isinstance(setting, TileFormulas) else setting

        groups = _groups(self.kernel).items()
        return [group(*map(value, group._fields)) if group else value(n) for n, group in groups]

    def options(self, backend: str) -> list[dict[str, int | bool]]:
        """Returns the compiler's options to try. The first that spills no register is taken.

        If all spill, the last is taken. Left alone, NVIDIA's assembler may spill a few values to
        fit one more program.
        """
        # The accuracy bound counts on (x - center) * a + b rounding only once after the difference.
        usual = {"num_warps": self.warps, "enable_fp_fusion": True}
        # Without `debug`, Triton drops the merge's assertion. With it, it would check overflows.
        usual |= {"debug": True, "sanitize_overflow": False}
        roomy = usual | {"maxnreg": min(_REGISTERS_PER_THREAD, _REGISTERS_PER_LANE // self.warps)}
        return [usual, roomy] if backend == "cuda" else [usual]


def _groups(kernel: Kernel) -> dict[str, Any]:
    """Returns, for each of the kernel's parameters, its `NamedTuple` class or None."""
    kinds = inspect.get_annotations(kernel.fn, eval_str=True)
    return {n: kinds[n] if hasattr(kinds[n], "_fields") else None for n in kernel.arg_names}


class Table(NamedTuple):
    """An array in the workspace of one call."""

    dtype: str
    length: int


class Schedule(NamedTuple):
    launches: Sequence[Launch]
    arrays: Mapping[str, Operand]
    tables: Mapping[str, Table]
