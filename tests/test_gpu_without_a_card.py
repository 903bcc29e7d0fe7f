"""What the interpreter and the compiler can prove about the GPU kernels."""

import re
from pathlib import Path

import gpu_compiler
import pytest
import torch
from triton.backends.compiler import GPUTarget

from normkit import _gpu, _ops
from normkit._bench import contenders, workloads
from normkit._gpu.schedules.tiling import Tiling
from normkit.torch import functional

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_86": GPUTarget("cuda", 86, 32),
    "sm_89": GPUTarget("cuda", 89, 32),
    "sm_120": GPUTarget("cuda", 120, 32),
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
    monkeypatch.setattr(functional, "_apply", lambda *args: args)

    def find(selected):
        found = {}
        for workload in selected:
            x, *parameters = (
                torch.empty(shape, dtype=getattr(torch, workload.dtype), device="meta")
                for shape in (workload.shape, *workload.parameter_shapes, *workload.step_shapes)
            )
            if workload.layout == "channels_last":
                x = x.movedim(1, -1).contiguous().movedim(-1, 1)
            call = contenders._function(functional, workload, x)(x, *parameters)
            found |= {key: (workload, *rest) for key, *rest in gpu_compiler.sources(*call)}
        return found

    return find


@pytest.mark.parametrize(
    "target",
    [
        t if t in ("sm_80", "sm_100", "gfx942") else pytest.param(t, marks=pytest.mark.slow)
        for t in TARGETS
    ],
)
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

    def meta(**shapes):
        arrays = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        return arrays | ({"lengths": arrays["lengths"].long()} if "lengths" in arrays else {})

    x, c, cell = (2, 6, 9), (6,), (2, 6)
    running, modulation = {"running_mean": c, "running_var": c}, {"scale": cell, "shift": cell}
    for call in [
        (
            _ops.GroupNorm,
            meta(x=x, bias=c, offset=cell, shortcut=x, lengths=(2,), **modulation),
            (2, 1e-5, 1, "silu"),
        ),
        (_ops.GroupNorm, meta(x=x, weight=c, shortcut=x, **modulation), (2, 1e-5, 1, "relu")),
        (
            _ops.InstanceNorm,
            meta(x=x, weight=c, bias=c, lengths=(2,), **running),
            (True, 0.1, 1e-5, 1, None, True),
        ),
        (_ops.InstanceNorm, meta(x=x, **running), (False, 0.1, 1e-5, 1, None, True)),
        (
            _ops.AddRMSNorm,
            meta(x=x, weight=c, residual=x, **modulation),
            (6, None, 1, None, False, ("norm",)),
        ),
        (_ops.RMSNorm, meta(x=x, gate=x, scale=x, shift=x), (9, None, None, "gelu", True)),
        (_ops.Normalize, meta(x=x, weight=c), (2, 1, 1e-12, "silu")),
        (_ops.SpectralNorm, meta(x=x, u=c, v=(18,)), (1,)),
    ]:
        found |= {key: (None, *rest) for key, *rest in gpu_compiler.sources(*call)}
    halved = _ops.GroupNorm, meta(x=x, weight=c), (2, 1e-5, 1, None)
    found |= {key: (None, *rest) for key, *rest in gpu_compiler.sources(*halved, in_halves=True)}
    for _, source, launch in found.values():
        assert gpu_compiler.build(source, launch, TARGETS[target]).kernel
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
    for (name, *_), (workload, source, launch) in variants(selected).items():
        compiled = gpu_compiler.build(source, launch, TARGETS["sm_90"])
        # Vectors must carry all of a thread's share of every large array.
        share = tile_elements(source) * getattr(torch, dtype).itemsize // (32 * launch.warps)
        for kind, arrays in ("ld", {"x", "dy"}), ("st", {"y", "dx"}):
            words = re.findall(rf"{kind}\.global\.v([248])\.b32", compiled.asm["ptx"])
            if 4 * sum(map(int, words)) < share * len(arrays & set(source.signature)):
                faults.append(f"{workload.name}: {name} has scalar {kind}")
        if spilled := gpu_compiler.spilled_bytes(compiled):
            faults.append(f"{workload.name}: {name} spills {spilled} bytes")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("target", ["sm_86", "sm_89", "sm_120"])
def test_only_merges_compute_in_float64(target):
    x = torch.empty(2, 320, 64, 64, dtype=torch.bfloat16, device="meta")
    arrays = {"x": x.to(memory_format=torch.channels_last), "weight": x.new_empty(320)}
    calls = [
        (_ops.GroupNorm, arrays, (32, 1e-5, 1, ("leaky_relu", 0.1))),
        (_ops.LayerNorm, {"x": x}, (64, 1e-5, None)),
    ]
    counts = {}
    for call, in_halves in zip(calls, [True, False], strict=True):
        for (name, *_), source, launch in gpu_compiler.sources(*call, in_halves=in_halves):
            ptx = gpu_compiler.build(source, launch, TARGETS[target]).asm["ptx"]
            found = re.findall(r"\b(?:add|sub|mul|fma|div|rcp|sqrt|cvt|setp)[.\w]*\.f64", ptx)
            counts[name.removeprefix("normkit._gpu.kernels.")] = len(found)
    assert counts["merges.merge"] > 20 and counts["rows.forward"] <= 8  # It stores statistics.
    free = [name for name in counts if name.startswith("moments.")] + ["rows.backward"]
    assert [counts[name] for name in free] == [0] * 5, counts
