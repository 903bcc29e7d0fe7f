"""Compiles a plan's Triton kernels ahead of time, for a card that need not be present."""

import re
import subprocess
import tempfile

import triton
from triton.compiler import ASTSource

from normkit import _gpu
from normkit._core.arrays import present
from normkit._core.problem import Join, Stage
from normkit._gpu.program import declared_local_bytes
from normkit.torch._kernels import planning
from normkit.torch._operators import arguments

_ALIGNED = [["tt.divisibility", 16]]
_TYPES = {"float16": "*fp16", "bfloat16": "*bf16", "float32": "*fp32", "float64": "*fp64"}


class Pointer(str):
    """The type of an array."""


def sources(record, arrays, attributes, *_, in_halves=False):
    """For each launch: a key that tells variants apart, the source and the launch."""
    arrays = present(arrays)
    op = arguments.check(record, arrays, attributes)
    problem = planning.problem_for(op, op.in_slots(arrays), arrays["x"].dtype, None)
    halves = Stage.MEASURE, Stage.APPLY, Stage.MEASURE_GRADIENT, Stage.APPLY_GRADIENT
    stages = halves if in_halves else (Stage.FORWARD, Stage.BACKWARD)
    schedules = [_gpu.schedule(problem, stage) for stage in stages]
    if in_halves:
        running = dict.fromkeys(("running_mean", "running_var"), problem.inputs["t0"])
        schedules.append(_gpu.schedule_join(Join(2, 3, 0.1, running)))
    yield from _sources_of(schedules)


def _sources_of(schedules):
    for schedule in schedules:
        dtypes = {name: array.dtype for name, array in schedule.arrays.items()}
        dtypes |= {name: dtype for name, (dtype, _) in schedule.tables.items()}
        pointers = {name: Pointer(_TYPES[dtype]) for name, dtype in dtypes.items()}
        for launch in schedule.launches:
            kernel, signature, constants, aligned = launch.kernel, {}, {}, {}
            given = zip(kernel.params, launch.arguments(pointers), strict=True)
            for index, (parameter, value) in enumerate(given):
                if parameter.is_constexpr:
                    signature[parameter.name], constants[(index,)] = "constexpr", value
                else:
                    found = _type_of(value, (index,), constants, aligned)
                    signature[parameter.name] = parameter.annotation_type or found
            key = f"{kernel.fn.__module__}.{kernel.fn.__name__}", str(signature), str(constants)
            yield key, ASTSource(kernel, signature, constants, aligned), launch


def _type_of(value, path, constants, aligned):
    """Returns an argument's type, and notes under its path whether it is absent or aligned."""
    if isinstance(value, tuple):
        types = [_type_of(each, (*path, i), constants, aligned) for i, each in enumerate(value)]
        return getattr(value, "_make", tuple)(types)
    if value is None:
        constants[path] = None
        return "constexpr"
    if isinstance(value, Pointer):
        aligned[path] = _ALIGNED
        return str(value)
    return "fp32" if isinstance(value, float) else "i32" if value < 2**31 else "i64"


def build(source, launch, target):
    """With the options that a launcher would take."""
    *earlier, last = launch.options(target.backend)
    for options in earlier:
        if not spilled_bytes(compiled := triton.compile(source, target=target, options=options)):
            return compiled
    return triton.compile(source, target=target, options=last)


def spilled_bytes(compiled):
    return max(local_bytes(compiled) - declared_local_bytes(compiled.asm["ptx"]), 0)


def local_bytes(compiled):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return sum(int(re.search(rf"{kind}:(\d+)", usage)[1]) for kind in ("STACK", "LOCAL"))
