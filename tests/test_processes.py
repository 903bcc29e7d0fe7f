"""What only a new process can show."""

import re
import shutil
import subprocess
import sys
import textwrap

import pytest

COUNT_COMPILATIONS = """
    import numpy as np, normkit.numpy as nk
    from normkit._cpu import compiler
    compiled, optimized = [], compiler.optimized
    compiler.optimized = lambda unit: compiled.append(unit) or optimized(unit)
    for length in 99, 50000:
        x = np.arange(8 * length, dtype="f").reshape(2, 4, length)
        y, pullback = nk.group_norm_vjp(x, 2)
        pullback(y)
        assert abs(y.std() - 1) < 1e-3
    print(len(compiled))
"""
# The driver, and each pass's control code and sweeps. The second shape adds none.
UNITS = 11


def test_a_second_process_compiles_nothing_and_a_damaged_file_is_rebuilt(python, tmp_path):
    assert python(COUNT_COMPILATIONS, NORMKIT_CACHE_DIR=tmp_path) == str(UNITS)
    assert python(COUNT_COMPILATIONS, NORMKIT_CACHE_DIR=tmp_path) == "0"
    damaged = next(tmp_path.rglob("*.o"))
    damaged.write_bytes(damaged.read_bytes()[:500])
    assert python(COUNT_COMPILATIONS, NORMKIT_CACHE_DIR=tmp_path) == "1"


def test_works_without_a_writable_cache_or_openmp(python, tmp_path):
    (tmp_path / "file").touch()
    code = "\n    import sys; sys.modules['numba.np.ufunc.omppool'] = None" + COUNT_COMPILATIONS
    code += "    import ctypes; from normkit._cpu import pool\n"
    code += "    fallback = ctypes.cast(pool._on_python_threads, ctypes.c_void_p).value\n"
    code += "    assert pool.parallel_for() == fallback"
    assert python(code, NORMKIT_CACHE_DIR=tmp_path / "file", OMP_NUM_THREADS=2) == str(UNITS)


def test_a_forked_child_works_after_its_parent_used_threads(python):
    python("""
        import os, signal, numpy as np, normkit, normkit.numpy as nk
        normkit.set_num_threads(2)
        x = np.random.default_rng(0).standard_normal((4, 8, 20000), "f")
        y = nk.group_norm(x, 4)
        assert len(os.listdir("/proc/self/task")) > 1
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(0 if np.array_equal(nk.group_norm(x, 4), y) else 1)
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_a_child_that_imports_normkit_after_the_fork_works(python):
    python("""
        import os, signal, torch
        torch.set_num_threads(2)
        x = torch.randn(4, 8, 20000).exp().numpy()
        if not (child := os.fork()):
            signal.alarm(60)
            import normkit.numpy as nk
            os._exit(0 if abs(nk.group_norm(x, 4).std() - 1) < 1e-3 else 1)
        assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.parametrize("limit", [1, 2])
def test_paddles_calls_run_on_paddles_own_threads(python, limit):
    code = """
        import os, paddle, normkit, normkit.paddle.functional as F
        def threads():
            return len(os.listdir("/proc/self/task"))
        x = paddle.randn([4, 8, 20000])
        normkit.set_num_threads(1)
        alone, before = F.group_norm(x, 4), threads()
        normkit.set_num_threads(2)
        assert paddle.equal_all(F.group_norm(x, 4), alone)
        after = threads()
        paddle.base.core.set_num_threads(2)
        paddle.ones([999, 999]) @ paddle.ones([999, 999])
        print(after > before, threads() > after)
    """
    assert python(code, OMP_THREAD_LIMIT=limit).endswith(f"{limit > 1} False")


def test_threads_work_in_a_containers_first_process():
    isolate = ["unshare", "--map-root-user", "--pid", "--fork"]
    if not shutil.which("unshare") or subprocess.run([*isolate, "true"]).returncode:
        pytest.skip("needs process namespaces")
    code = "import os; assert os.getppid() == 0\n" + textwrap.dedent(COUNT_COMPILATIONS)
    subprocess.run([*isolate, sys.executable, "-c", code], check=True, timeout=300)


def test_arrays_beside_a_protected_page_survive_every_tail_length(python):
    assert int(python("import guard_pages; print(guard_pages.run_every_tail())")) > 1000


@pytest.mark.parametrize(
    ("cpu", "features", "bits"),
    [("x86-64", "+sse2", 128), ("haswell", "+avx2,+fma,+f16c", 256)],
)
@pytest.mark.parametrize(
    "selection", ["16_bit_value or mean10000-float32", pytest.param("test", marks=pytest.mark.slow)]
)
def test_kernel_tests_pass_on_other_processors(python, cpu, features, bits, selection):
    from normkit._cpu import target

    if not target.TRIPLE.startswith("x86") or bits > target.VECTOR_BITS:
        pytest.skip("this processor cannot run that code")
    code = f"""
        import pytest, sys
        from normkit._cpu import target
        assert target.VECTOR_BITS == {bits}
        files = ["test_numpy.py", "test_hard_cases.py"]
        sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-k", "{selection}", *files]))
    """
    assert " passed" in python(code, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "dtype", "wanted"),
    [
        (
            "x86_64",
            "skylake-avx512",
            "+avx512f,+avx512bw,+avx512vl,+f16c,+fma",
            "float16",
            r"vfmadd\d+ps.*zmm",
        ),
        (
            "x86_64",
            "cooperlake",
            "+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512bf16,+f16c,+fma",
            "bfloat16",
            r"vcvtne2ps2bf16.*zmm",
        ),
        ("aarch64", "generic", "+neon", "float16", r"fcvtl2?\s+v\d+\.4s[\s\S]*fmla\s+v\d+\.4s"),
    ],
)
def test_code_for_processors_that_are_not_here_uses_full_registers(
    python, triple, cpu, features, dtype, wanted
):
    code = f"""
        import llvmlite.binding as llvm, numba
        from unittest import mock
        host = llvm.get_process_triple
        llvm.get_process_triple = lambda: "{triple}-unknown-linux-gnu"
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        with mock.patch.multiple(numba.core.config, CPU_NAME="{cpu}", CPU_FEATURES="{features}"):
            from normkit._cpu import compiler
        llvm.get_process_triple = host
        import cases, normkit.numpy as nk
        from normkit._cpu.program import Program
        def show(variant):
            for unit in filter(None, compiler.units(variant)[2:]):
                print(compiler.machine().emit_assembly(compiler.optimized(unit)))
            print("next kernel")
            return [1] * len(compiler.units(variant))
        compiler.addresses, Program.launch = show, lambda *_: None
        for case, dtype in [
            (cases.group_norm((2, 4, 99), 2, "gelu"), "{dtype}"),
            (cases.renorm((4, 11), 2.5, 0), "bfloat16"),
            (cases.lrn((2, 5, 9), 3), "float64"),
        ]:
            case.differentiate(getattr(nk, case.operator + "_vjp"), *case.arrays(dtype))
    """
    kernels = python(code).split("next kernel")[:-1]
    assert len(kernels) == 6 and re.search(wanted, kernels[0])


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("normkit", "numba numpy torch paddle triton"),
        ("normkit.numpy", "torch paddle triton"),
        ("normkit.paddle", "torch triton"),
        ("normkit.torch", "paddle triton numba"),
    ],
)
def test_imports_are_light(python, module, absent):
    assert (
        python(f"import sys, {module}; print(set({absent.split()}) & set(sys.modules))") == "set()"
    )
