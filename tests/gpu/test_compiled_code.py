"""What Triton's compiler can prove about the GPU kernels, without a card."""

import re
from pathlib import Path

import breadth
import expressions
import gpu_compiler
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from normkit import _gpu, _ops
from normkit._command.bench import contenders, workloads
from normkit._core.slots import ELEMENTS
from normkit._gpu.schedules.tiling import Tiling
from normkit.torch import _dispatch, functional

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_86": GPUTarget("cuda", 86, 32),
    "sm_89": GPUTarget("cuda", 89, 32),
    "sm_120": GPUTarget("cuda", 120, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


@pytest.fixture
def variants(monkeypatch):
    """The distinct kernel variants that some workloads launch."""
    monkeypatch.setattr(functional, "_apply", lambda *args, **_: args)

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


@pytest.fixture
def sources_of(monkeypatch):
    """The kernels of a case of `expressions`."""
    monkeypatch.setattr(_dispatch, "apply", gpu_compiler.sources)

    def find(case, dtype=torch.float32):
        found = case.call(case.tensors(dtype))
        return found if case.stores else found[0]

    return find


# CI has time for the oldest and the newest of NVIDIA's targets, the H100, and AMD's.
@pytest.mark.parametrize(
    "target",
    [
        "sm_80",
        *map(breadth.slow, ["sm_90", "sm_120", "gfx942"]),
        *map(breadth.huge, ["sm_86", "sm_89", "sm_100"]),
    ],
)
def test_every_kernel_compiles(target, variants, sources_of):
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

    x, c, per_sample = (2, 6, 9), (6,), (2, 6)
    running, modulation = (
        {"running_mean": c, "running_var": c},
        {"scale": per_sample, "shift": per_sample},
    )
    for call in [
        (
            _ops.GroupNorm,
            meta(x=x, bias=c, offset=per_sample, shortcut=x, lengths=(2,), **modulation),
            {"groups": 2, "eps": 1e-05, "activation": "silu"},
        ),
        (
            _ops.GroupNorm,
            meta(x=x, weight=c, shortcut=x, **modulation),
            {"groups": 2, "eps": 1e-05, "activation": "relu"},
        ),
        (
            _ops.InstanceNorm,
            meta(x=x, weight=c, bias=c, lengths=(2,), **running),
            {"training": True, "momentum": 0.1, "eps": 1e-05},
        ),
        (
            _ops.InstanceNorm,
            meta(x=x, **running),
            {"training": False, "momentum": 0.1, "eps": 1e-05},
        ),
        (
            _ops.AddRMSNorm,
            meta(x=x, weight=c, residual=x, **modulation),
            {"normalized_shape": 6, "eps": None, "channel_axis": 1, "rounds_after": ("norm",)},
        ),
        (
            _ops.RMSNorm,
            meta(x=x, gate=x, scale=x, shift=x),
            {"normalized_shape": 9, "eps": None, "activation": "gelu", "gate_first": True},
        ),
        (
            _ops.Normalize,
            meta(x=x, weight=c),
            {"p": 2, "axis": 1, "eps": 1e-12, "activation": "silu"},
        ),
        (_ops.SpectralNorm, meta(x=x, u=c, v=(18,)), {"axis": 1}),
    ]:
        found |= {key: (None, *rest) for key, *rest in gpu_compiler.sources(*call)}
    halved = _ops.GroupNorm, meta(x=x, weight=c), {"groups": 2, "eps": 1e-05, "activation": None}
    found |= {key: (None, *rest) for key, *rest in gpu_compiler.sources(*halved, in_halves=True)}
    found |= {key: (None, *rest) for key, *rest in sources_of(expressions.MODELS["response sum"])}
    for _, source, launch in found.values():
        assert gpu_compiler.build(source, launch, TARGETS[target]).kernel
    defined = {
        f"normkit._gpu.kernels.{path.stem}.{name}"
        for path in Path(_gpu.__file__).parent.glob("kernels/*.py")
        for name in re.findall(r"@kernel\ndef (\w+)", path.read_text())
    }
    assert {key[0] for key in found} == defined


@pytest.mark.slow
@pytest.mark.parametrize("name", ["snake", "layer scale", "dynamic tanh"])
def test_expressions_compile(name, sources_of):
    target = TARGETS["gfx942" if name == "dynamic tanh" else "sm_90"]
    for _, source, launch in sources_of(expressions.MODELS[name], torch.bfloat16):
        assert gpu_compiler.build(source, launch, target).kernel


@pytest.mark.parametrize("dtype", [torch.float32, breadth.slow(torch.float64)], ids=str)
def test_functions_use_no_instruction_that_is_accurate_only_in_part(dtype, sources_of):
    tree = "pow", "x", "n0"
    for name in "sin", "cos", "exp", "log", "tanh", "erf", "sqrt", "rsqrt":
        tree = name, tree
    case = expressions.Case("map", tree, numbers=(1.5,))
    _, source, _ = next(sources_of(case, dtype))
    # A small tile compiles sooner.
    place = next(key for key, value in source.constants.items() if isinstance(value, Tiling))
    source.constants[place] = source.constants[place]._replace(rows=1, columns=32)
    compiled = triton.compile(source, target=TARGETS["sm_90"], options={"num_warps": 1})
    # The reduction of a large angle has an array in local memory, which is no spill.
    assert gpu_compiler.local_bytes(compiled) and not gpu_compiler.spilled_bytes(compiled)
    ptx = compiled.asm["ptx"]
    assert re.search(r"\bsqrt\.rn\.f(32|64)", ptx)
    assert not re.findall(r"\b(?:sin|cos|lg2|tanh|r?sqrt|div)\.approx", ptx)


@pytest.mark.parametrize("step", [("mul", "x", "x"), breadth.slow(("silu", "x"))], ids=str)
def test_no_step_is_contracted_with_the_next(step, sources_of):
    """Each last product is contracted with the barrier's zero, and t0 is subtracted after that."""
    case = expressions.Case("map", ("sub", step, "t0"), roles=(ELEMENTS,))
    _, source, launch = next(sources_of(case))
    ptx = gpu_compiler.build(source, launch, TARGETS["sm_90"]).asm["ptx"]
    contracted = dict(re.findall(r"fma\.rn\.f32\s+(%\w+), %\w+, %\w+, (%\w+);", ptx))
    minuends = re.findall(r"sub\.f32\s+%\w+, (%\w+),", ptx)
    assert len(set(contracted.values())) == 1 and set(minuends) == set(contracted)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_limits_and_fixed_powers_compile(target, dtype, sources_of):
    tree = "clamp_min", ("maximum", ("minimum", "x", 2.0), ("full_exp2", "x")), "n0"
    tree = "multiply_add", ("fixed_power", tree, -0.5), ("div", "n0", "x"), "x"
    for _, source, launch in sources_of(expressions.Case("map", tree, numbers=(1.5,)), dtype):
        assert gpu_compiler.build(source, launch, TARGETS[target]).kernel


def test_a_quotient_is_rounded_correctly(sources_of):
    _, source, launch = next(sources_of(expressions.Case("map", ("div", "x", "n0"), numbers=(3,))))
    ptx = gpu_compiler.build(source, launch, TARGETS["sm_90"]).asm["ptx"]
    assert set(re.findall(r"div\.\w+\.f32", ptx)) == {"div.rn.f32"}


def tile_elements(source):
    constants = source.constants.values()
    return sum(tile.rows * tile.columns for tile in constants if isinstance(tile, Tiling))


def called_directly(dtype, words):
    return [workload for workload in workloads.select([dtype], words) if not workload.written]


OPERATORS = sorted({workload.operator for workload in called_directly("float32", [])})


@pytest.mark.parametrize("dtype", [breadth.huge("float32"), "bfloat16"])
@pytest.mark.parametrize("operator", breadth.slow_except(["layer_norm"], OPERATORS))
def test_benchmark_shapes_are_vectorized_without_spills(operator, dtype, variants):
    selected = [w for w in called_directly(dtype, [operator]) if w.size > workloads.LARGE]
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


@pytest.mark.parametrize("target", breadth.slow_after(1, ["sm_86", "sm_89", "sm_120"]))
def test_only_merges_compute_in_float64(target):
    x = torch.empty(2, 320, 64, 64, dtype=torch.bfloat16, device="meta")
    arrays = {"x": x.to(memory_format=torch.channels_last), "weight": x.new_empty(320)}
    calls = [
        (_ops.GroupNorm, arrays, {"groups": 32, "eps": 1e-05, "activation": ("leaky_relu", 0.1)}),
        (_ops.LayerNorm, {"x": x}, {"normalized_shape": 64, "eps": 1e-05}),
    ]
    counts = {}
    for call, in_halves in zip(calls, [True, False], strict=True):
        for (name, *_), source, launch in gpu_compiler.sources(*call, in_halves=in_halves):
            ptx = gpu_compiler.build(source, launch, TARGETS[target]).asm["ptx"]
            found = re.findall(r"\b(?:add|sub|mul|fma|div|rcp|sqrt|cvt|setp)[.\w]*\.f64", ptx)
            counts[name.removeprefix("normkit._gpu.kernels.")] = len(found)
    # A thread has 4 rows here. Storing the statistics of one takes 4, and 3 on the rare branch.
    assert counts["merges.merge"] > 20 and counts["rows.forward"] <= 4 * (4 + 3) + 1
    free = [name for name in counts if name.startswith("moments.")] + ["rows.backward"]
    assert [counts[name] for name in free] == [0] * 5, counts
