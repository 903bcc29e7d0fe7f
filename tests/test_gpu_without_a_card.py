"""What the interpreter and the compiler can prove about the GPU kernels."""

import re
from pathlib import Path

import gpu_compiler
import pytest
import torch
from triton.backends.compiler import GPUTarget

from normkit import _gpu
from normkit._bench import contenders, workloads
from normkit._gpu.tiling import Tiling
from normkit._ops.batch_norm import InstanceNorm
from normkit._ops.group_norm import GroupNorm
from normkit._ops.layer_norm import TwiceRoundedRMSNorm
from normkit._ops.spectral_norm import SpectralNorm
from normkit.torch import functional

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


@pytest.mark.skipif(torch.cuda.is_available(), reason="these tests run natively")
def test_the_gpu_tests_pass_under_the_interpreter(python):
    code = "import pytest, sys; sys.exit(pytest.main(['-q', '-p', 'no:cacheprovider', 'gpu']))"
    assert " passed" in python(code, NORMKIT_BACKEND="triton", TRITON_INTERPRET=1)


@pytest.fixture
def variants(monkeypatch):
    """The distinct kernel variants that some workloads launch."""
    monkeypatch.setattr(functional, "_apply", lambda *args: (*args[:2], args[2:]))

    def find(selected):
        found = {}
        for workload in selected:
            x, *parameters = (
                torch.empty(shape, dtype=getattr(torch, workload.dtype), device="meta")
                for shape in (workload.shape, *workload.parameter_shapes)
            )
            if workload.layout == "channels_last":
                x = x.movedim(1, -1).contiguous().movedim(-1, 1)
            call = contenders._function(functional, workload, x)(x, *parameters)
            found |= {key: (workload, *rest) for key, *rest in gpu_compiler.sources(*call)}
        return found

    return find


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles(target, variants):
    def workload(operator, shape, dtype, layout="planar", **attributes):
        return workloads.Workload(operator, shape, attributes, "", dtype, layout)

    found = variants(
        [
            workload("group_norm", (2, 8, 7), "float64", num_groups=2, activation="gelu"),
            workload("group_norm", (64, 64), "float16", num_groups=2, activation="mish"),
            workload("group_norm", (1, 4, 2**31 + 1), "bfloat16", num_groups=1, activation="relu"),
            workload("local_response_norm", (2, 70, 9), "float64", size=5, alpha=1.0, beta=0.6),
            workload("local_response_norm", (2, 2000, 3), "float16", "channels_last", size=999),
            workload("batch_norm", (3, 8, 7), "float16"),
            workload("layer_norm", (3, 9001), "float64"),
            workload("rms_norm", (99, 64), "bfloat16"),
            workload("renorm", (8, 9), "float32", p=2.5, axis=0, max_norm=1.0),
            workload("renorm", (99, 9), "float64", p=2.5, axis=1, max_norm=1.0),
        ]
    )

    def meta(*shapes):
        return [shape and torch.empty(shape, device="meta") for shape in shapes]

    x, c, cell, lengths = (2, 6, 9), (6,), (2, 6), torch.ones(2, dtype=torch.int64, device="meta")
    for call in [
        (GroupNorm, [*meta(x, None, c, cell, cell), lengths], (2, 1e-5, 1, None)),
        (GroupNorm, meta(x, c, None, cell, cell, None), (2, 1e-5, 1, None)),
        (InstanceNorm, [*meta(x, c, c), lengths, *meta(c, c)], (True, 0.1, 1e-5, 1, None, True)),
        (InstanceNorm, meta(x, None, None, None, c, c), (False, 0.1, 1e-5, 1, None, True)),
        (TwiceRoundedRMSNorm, meta(x, c, None, x), (6, None, 1)),
        (SpectralNorm, meta(x, c, (18,)), (1,)),
    ]:
        found |= {key: (None, *rest) for key, *rest in gpu_compiler.sources(*call)}
    for _, source, warps in found.values():
        assert gpu_compiler.build(source, warps, TARGETS[target]).kernel
    defined = {
        f"normkit._gpu.kernels.{path.stem}.{name}"
        for path in Path(_gpu.__file__).parent.glob("kernels/*.py")
        for name in re.findall(r"@kernel\ndef (\w+)", path.read_text())
    }
    assert {key[0] for key in found} == defined


def tile_elements(source):
    constants = source.constants.values()
    return sum(tile.rows * tile.columns for tile in constants if isinstance(tile, Tiling))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "operator", sorted({w.operator for w in workloads.select(["float32"], [])})
)
def test_benchmark_shapes_are_vectorized_without_spills(operator, dtype, variants):
    selected = [w for w in workloads.select([dtype], [operator]) if w.size > workloads.LARGE]
    faults = []
    for (name, *_), (workload, source, warps) in variants(selected).items():
        compiled = gpu_compiler.build(source, warps, TARGETS["sm_90"])
        # Vectors must carry all of a thread's share of every large array.
        share = tile_elements(source) * getattr(torch, dtype).itemsize // (32 * warps)
        for kind, arrays in ("ld", {"x", "dy"}), ("st", {"y", "dx"}):
            words = re.findall(rf"{kind}\.global\.v([248])\.b32", compiled.asm["ptx"])
            if 4 * sum(map(int, words)) < share * len(arrays & set(source.signature)):
                faults.append(f"{workload.name}: {name} has scalar {kind}")
        if spilled := gpu_compiler.spilled_bytes(compiled):
            faults.append(f"{workload.name}: {name} spills {spilled} bytes")
    assert not faults, "\n".join(faults)
