"""Compiles a plan's Triton kernels ahead of time, for a card that need not be present."""

import re
import subprocess
import tempfile

import triton
from triton.compiler import ASTSource

from normkit import _gpu
from normkit.torch import _conventions, _planning

_TYPES = {"float16": "*fp16", "bfloat16": "*bf16", "float32": "*fp32", "float64": "*fp64"}


def sources(record, tensors, attributes):
    """For each launch: a key that tells variants apart, the source and the number of warps."""
    plan = _planning.plan_for(_conventions.check(record, tensors, attributes), tensors, False)
    for program in _gpu.prepare(plan)[:2]:
        pointers = {**program.arrays, **{name: t[0] for name, t in program.tables.items()}}
        for kernel, _, warps, settings in program.launches:
            signature, constants, aligned = {}, {}, {}
            for index, parameter in enumerate(kernel.params):
                name, value = parameter.name, settings.get(parameter.name)
                if name in pointers and name not in settings:
                    signature[name] = _TYPES[pointers[name]]
                    aligned[(index,)] = [["tt.divisibility", 16]]
                elif parameter.is_constexpr or value is None:
                    signature[name], constants[name] = "constexpr", value
                else:
                    signature[name] = parameter.annotation_type or (
                        "i32" if value < 2**31 else "i64"
                    )
            key = f"{kernel.fn.__module__}.{kernel.fn.__name__}", str(signature), str(constants)
            yield key, ASTSource(kernel, signature, constants, aligned), warps


def build(source, warps, target):
    return triton.compile(source, target=target, options={"num_warps": warps})


def spilled_bytes(compiled):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return sum(int(re.search(rf"{kind}:(\d+)", usage)[1]) for kind in ("STACK", "LOCAL"))
