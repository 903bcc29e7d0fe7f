"""Whose threads run a launch. Each test has a new process, where no other framework is loaded."""

import sys

import pytest

only_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_the_own_pool_keeps_its_threads_and_serves_any_number_of_callers(python):
    python("""
        import concurrent.futures, time, numpy as np, normkit, normkit.numpy as nk, shares
        from normkit._cpu import pool
        from normkit.numpy._memory import NumpyMemory
        own = pool.openmp(NumpyMemory.openmp_libraries)
        assert not any(own)
        shares.keeps_its_threads(own)
        time.sleep(0.5)  # The workers fall asleep.
        before = time.process_time()
        time.sleep(0.5)
        assert time.process_time() - before < 0.1
        shares.keeps_its_threads(own)

        x = np.random.default_rng(0).standard_normal((64, 8192), "f")
        normkit.set_num_threads(1)
        alone = nk.rms_norm(x, 8192)
        normkit.set_num_threads(5)
        def is_right(call):
            time.sleep(call % 3 / 1000)
            return np.array_equal(nk.rms_norm(x, 8192), alone)
        with concurrent.futures.ThreadPoolExecutor(3) as callers:
            assert all(callers.map(is_right, range(300)))
    """)


@only_linux
def test_the_caller_does_the_shares_of_threads_that_cannot_start(python):
    python("""
        import threading, shares
        from normkit._cpu.control.threads import OpenMP
        threading.stack_size(1 << 60)
        for _ in range(2):
            assert shares.launch(OpenMP(), 3) == [threading.get_native_id()] * 3
    """)


@only_linux
def test_numpy_loads_no_openmp_runtime_and_starts_threads_only_for_large_arrays(python):
    python("""
        import os, re, pathlib, numpy as np, normkit, normkit.numpy as nk
        normkit.set_num_threads(1)
        nk.rms_norm(np.ones((64, 8192), "f"), 8192)  # Compiling may start other libraries' threads.
        normkit.set_num_threads(3)
        before = len(os.listdir("/proc/self/task"))
        for rows, workers in (12, 0), (16, 1), (64, 2), (64, 2):
            nk.rms_norm(np.ones((rows, 8192), "f"), 8192)
            assert len(os.listdir("/proc/self/task")) == before + workers
        assert not re.search("lib[gi]?omp", pathlib.Path("/proc/self/maps").read_text())
    """)


def test_pytorchs_calls_run_on_pytorchs_runtime(python):
    python("""
        from normkit._cpu import pool
        assert not any(pool.openmp((None,)))  # What a NumPy call asks must not settle it.
        import os, sys, torch, shares, normkit.torch.functional as F
        from normkit.torch._kernels.memory import TorchMemory
        openmp = pool.openmp(TorchMemory.openmp_libraries)
        assert any(openmp)
        torch.set_num_threads(1)
        F.rms_norm(torch.ones(64, 8192), 8192)  # Compiling may start other libraries' threads.
        torch.set_num_threads(4)
        x = torch.randn(64, 8192).exp()  # This starts PyTorch's threads.
        before = os.listdir("/proc/self/task") if sys.platform == "linux" else None
        shares.keeps_its_threads(openmp)
        for rows in 4, 64:
            true = torch.rms_norm(x[:rows], [8192])
            torch.testing.assert_close(F.rms_norm(x[:rows], 8192), true)
        assert before is None or os.listdir("/proc/self/task") == before
    """)


@only_linux
def test_no_thread_starts_between_numpys_calls_and_pytorchs_operators(python):
    python("""
        import os, numpy as np, torch, normkit, normkit.numpy as nk, shares
        x = np.random.default_rng(0).standard_normal((64, 8192), "f")
        normkit.set_num_threads(1)
        alone = nk.rms_norm(x, 8192)

        def threads_in_a_round():
            assert np.array_equal(nk.rms_norm(x, 8192), alone)
            after_call = os.listdir("/proc/self/task")
            torch.from_numpy(x).exp()
            return {*after_call, *os.listdir("/proc/self/task")}

        for theirs, ours in (4, 2), (4, 3), (4, 4), (5, 2), (2, 3), (3, 6), (1, 4):
            torch.set_num_threads(theirs)
            normkit.set_num_threads(ours)
            first = threads_in_a_round()
            for _ in range(3):
                assert threads_in_a_round() <= first, (theirs, ours)
            with shares.counting_threads() as working:
                threads_in_a_round()
            assert working == [ours], (theirs, ours)
    """)


@only_linux
def test_numpy_takes_pytorchs_team_unless_most_of_it_would_idle(python):
    python("""
        import os, torch, shares
        from normkit._cpu import pool
        openmp = pool.openmp((None,))
        torch.set_num_threads(5)
        before = len(os.listdir("/proc/self/task"))
        few = shares.launch(openmp, 2, meet=True)
        assert len(os.listdir("/proc/self/task")) == before + 1
        team = shares.launch(openmp, 5, meet=True)
        assert few[1] not in team
        assert shares.launch(openmp, 3, meet=True) == team[:3]
        assert shares.launch(openmp, 7, meet=True)[:5] == team
    """)


def test_many_callers_share_the_pool_beside_their_teams(python):
    python("""
        import concurrent.futures, torch, shares
        from normkit._cpu import pool
        openmp = pool.openmp((None,))
        def call(_):
            torch.set_num_threads(2)
            shares.launch(openmp, 5)  # This checks that each share is done once.
        with concurrent.futures.ThreadPoolExecutor(3) as callers:
            list(callers.map(call, range(300)))
    """)


@pytest.mark.slow
@only_linux
def test_intels_own_interface_as_on_windows(python):
    python("""
        import shares
        from normkit._cpu import pool
        from normkit.paddle._kernels.memory import PaddleMemory
        openmp = pool.openmp(PaddleMemory.openmp_libraries)._replace(GOMP_parallel=0)
        assert openmp.kmpc_fork_call
        shares.keeps_its_threads(openmp)
    """)
