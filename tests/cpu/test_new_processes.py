"""What only a new process can show."""

import shutil
import subprocess
import sys
import textwrap

import breadth
import pytest
from compilations import COUNT_COMPILATIONS, UNITS


def test_a_second_process_compiles_nothing_and_a_damaged_file_is_rebuilt(python, tmp_path):
    assert python(COUNT_COMPILATIONS, NORMKIT_CACHE_DIR=tmp_path) == str(UNITS)
    assert python(COUNT_COMPILATIONS, NORMKIT_CACHE_DIR=tmp_path) == "0"
    damaged = next(tmp_path.rglob("*.o"))
    damaged.write_bytes(damaged.read_bytes()[:500])
    assert python(COUNT_COMPILATIONS, NORMKIT_CACHE_DIR=tmp_path) == "1"


def test_a_warm_call_does_not_import_numba(python):
    code = """
        import sys, numpy as np, normkit.numpy as nk
        x = np.arange(48, dtype="f").reshape(2, 4, 6)
        y, pullback = nk.group_norm_vjp(x, 2)
        pullback(y)
        assert abs(y.std() - 1) < 1e-3
        print("numba" in sys.modules)
    """
    python(code)
    assert python(code) == "False"


def test_works_without_a_writable_cache(python, tmp_path):
    (tmp_path / "file").touch()
    assert python(COUNT_COMPILATIONS, NORMKIT_CACHE_DIR=tmp_path / "file") == str(UNITS)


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


@pytest.mark.parametrize("limit", [breadth.slow(1), 2])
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


def test_threads_work_in_a_containers_first_process(monkeypatch):
    isolate = ["unshare", "--map-root-user", "--pid", "--fork"]
    if not shutil.which("unshare") or subprocess.run([*isolate, "true"]).returncode:
        pytest.skip("needs process namespaces")
    code = "import os; assert os.getppid() == 0\n" + textwrap.dedent(COUNT_COMPILATIONS)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    subprocess.run([*isolate, sys.executable, "-c", code], check=True, timeout=300)


def test_arrays_beside_a_protected_page_survive_some_tail_lengths(python):
    assert int(python("import guard_pages; print(guard_pages.run_some_tails())")) > 100


@pytest.mark.slow
def test_arrays_beside_a_protected_page_survive_every_tail_length(python):
    assert int(python("import guard_pages; print(guard_pages.run_every_tail())")) > 1000


@pytest.mark.parametrize(("count", "with_steps"), [(60, False), breadth.slow(400, True)])
@pytest.mark.parametrize("run", ["run_convolutions", "run_training"])
def test_convolutions_beside_a_protected_page_survive(python, run, count, with_steps):
    code = f"import guard_pages; print(guard_pages.{run}({count}, {with_steps}))"
    assert int(python(code)) == count


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_importing_after_paddle_in_a_worker_that_has_dropped_root(python):
    code = """
        import ctypes, os, pathlib, sys, types
        sys.modules["paddle"] = types.ModuleType("paddle")  # as Paddle's import leaves a process
        os.environ["OMP_NUM_THREADS"] = "1"
        import normkit
        source = pathlib.Path(normkit._threads.__file__).read_text()  # Only root may reach it.
        if os.getuid() == 0:
            os.setuid(65534)
        PR_SET_DUMPABLE = 4
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)  # Dropping root does this.
        assert not os.access("/proc/self/environ", os.R_OK)
        exec(source, module := {})
        assert module["get_num_threads"]() == normkit._threads._usable_cores()
    """
    python(code)


@pytest.mark.slow
def test_kernels_compile_although_numbas_jit_is_disabled(python, tmp_path):
    code = """
        import numba, numpy as np, normkit.numpy as nk
        y, pullback = nk.group_norm_vjp(np.arange(48, dtype="f").reshape(2, 4, 6), 2)
        assert abs(y.std() - 1) < 1e-3 and abs(pullback(y)[0]).max() < 1e-3
        assert numba.njit(own := lambda: 1) is own  # The user's functions still stay Python.
    """
    python(code, NUMBA_DISABLE_JIT=1, NORMKIT_CACHE_DIR=tmp_path)
