"""The kernels, built for other instruction sets than this processor's."""

import re
import sys

import breadth
import pytest

BASELINE = "x86-64", "+sse2", 128
AVX2 = "haswell", "+avx2,+fma,+f16c", 256
HARD_CASES = "16_bit_value or mean10000-float32 or three_quarters or share_begins"


@pytest.mark.parametrize(
    ("cpu", "features", "bits", "selection"),
    [
        (*BASELINE, "16_bit_value_survives or tiny_rows_beyond"),
        *(breadth.slow(*processor, "test_convolution") for processor in (BASELINE, AVX2)),
        *(breadth.slow(*processor, HARD_CASES) for processor in (BASELINE, AVX2)),
        *(pytest.param(*each, "test", marks=pytest.mark.huge) for each in (BASELINE, AVX2)),
    ],
)
def test_kernel_tests_pass_on_other_processors(python, cpu, features, bits, selection):
    from normkit._cpu import target

    if not target.TRIPLE.startswith("x86") or bits > target.VECTOR_BITS:
        pytest.skip("this processor cannot run that code")
    code = f"""
        import inner_pytest
        from normkit._cpu import target
        assert target.VECTOR_BITS == {bits}
        files = ["numpy/test_functions.py", "ops/test_hard_inputs.py", "ops/test_convolution.py"]
        files += ["ops/test_convolution_training.py", "cpu/test_windows.py"]
        files += ["cpu/test_pipelines.py"]
        inner_pytest.run("-m", "not huge", "-k", "{selection}", *files)
    """
    assert " passed" in python(code, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "dtype", "wanted"),
    [
        breadth.slow(
            "x86_64",
            "skylake-avx512",
            "+avx512f,+avx512bw,+avx512vl,+f16c,+fma",
            "float16",
            r"vfmadd\d+ps.*zmm",
        ),
        breadth.slow(
            "x86_64",
            "cooperlake",
            "+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512bf16,+f16c,+fma",
            "bfloat16",
            r"vcvtne2ps2bf16.*zmm",
        ),
        ("aarch64", "generic", "+neon", "float16", r"fcvtl2?\s+v\d+\.4s[\s\S]*fmla\s+v\d+\.4s"),
        breadth.slow("aarch64", "neoverse-v1", "+neon", "bfloat16", r"fmin\s[\s\S]*bfcvtn2\s"),
    ],
)
def test_code_for_processors_that_are_not_here_uses_full_registers(
    python, triple, cpu, features, dtype, wanted
):
    code = f"""
        import cases, other_targets
        triple = "{triple}-unknown-linux-gnu"
        other_targets.compile_for(other_targets.Target(triple, "{cpu}", "{features}"))
        from normkit._cpu import compiler, target
        for variant in other_targets.each_variant([
            (cases.group_norm((2, 4, 99), 2, "gelu"), "{dtype}"),
            (cases.renorm((4, 11), 2.5, 0), "bfloat16"),
            (cases.lrn((2, 5, 9), 3), "float64"),
        ]):
            for unit in filter(None, compiler.units(variant)[2:]):
                print(target.machine().emit_assembly(compiler.optimized(unit)))
            print("next kernel")
    """
    kernels = python(code).split("next kernel")[:-1]
    assert len(kernels) == 6 and re.search(wanted, kernels[0])


@pytest.mark.skipif(sys.platform != "linux", reason="links with the C library of Linux")
@pytest.mark.parametrize(
    ("system", "header"),
    [
        breadth.slow("APPLE", bytes.fromhex("cffaedfe 0c000001")),  # Mach-O for arm64
        breadth.slow("WINDOWS", b"\x7fELF"),
    ],
    ids=["apple", "windows"],
)
def test_code_for_other_systems_is_emitted_and_loaded(python, system, header):
    """The loader ends the process if it cannot relocate the code, or find a function in it."""
    python(f"""
        import cases, other_targets
        other_targets.compile_for(other_targets.{system})
        other_targets.link_foreign_names()
        from normkit._cpu import compiler
        variants = other_targets.each_variant([
            (cases.group_norm((2, 4, 99), 2, "gelu"), "float16"),
            (cases.group_norm((70, 48), 2), "float16"),
            (cases.renorm((4, 11), 3, 0), "bfloat16"),
        ])
        assert len(variants) == 6
        for variant in variants:
            for unit, address in zip(compiler.units(variant), compiler.addresses(variant)):
                assert unit is None or address and compiler.store(unit).startswith({header!r})
    """)
