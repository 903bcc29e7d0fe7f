"""Threads, forks and several processes, with every operator."""

import concurrent.futures
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import breadth
import pytest
import shares
import torch
from compilations import COUNT_COMPILATIONS, UNITS
from threaded_cases import CASES
from torch_cases import results

import normkit


def everything(_=None):
    return [
        torch.from_numpy(found) for case in CASES for found in results(case, *case.arrays())[:2]
    ]


def test_eight_threads_from_the_first_call_on(python, tmp_path):
    code = """
        import concurrent.futures, threading, cases, torch, torch_cases
        torch.set_num_threads(2)
        start, x = threading.Barrier(8), torch.randn(8, 4, 20000)
        def work(_):
            start.wait()
            return torch_cases.function_of(cases.rows("rms_norm", x.shape))(x, None)
        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            found = list(threads.map(work, range(8)))
        torch.testing.assert_close(found, [torch.rms_norm(x, [20000])] * 8)
    """
    python(code, NORMKIT_CACHE_DIR=tmp_path)
    labels = [path.name.rpartition("-")[0] for path in tmp_path.rglob("*.o")]
    assert "rows.forward" in labels and len(labels) == len(set(labels))


def test_eight_threads_and_changing_thread_counts_give_the_same_bits(two_torch_threads):
    before, first = torch.get_num_threads(), everything()
    with concurrent.futures.ThreadPoolExecutor(8) as callers:
        found = list(callers.map(everything, range(8)))
    for count in 1, 5, before:
        torch.set_num_threads(count)
        with shares.counting_threads() as threads:
            found.append(everything())
        assert max(threads) == torch.get_num_threads() == count
    torch.testing.assert_close(found, [first] * len(found), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["fork", breadth.slow("spawn")])
def test_data_loader_workers_after_the_parent_used_the_kernels(method, python):
    python(f"""
        import torch, threaded_cases
        data = threaded_cases.Normalized()
        true = [data[index] for index in range(len(data))]
        options = dict(num_workers=2, multiprocessing_context="{method}", timeout=300)
        found = list(torch.utils.data.DataLoader(data, None, **options))
        torch.testing.assert_close(found, true, rtol=0, atol=0)
    """)


def test_a_fork_while_another_thread_compiles(python, tmp_path):
    code = """
        import os, signal, threading, time, numpy as np, normkit.numpy as nk
        from normkit._cpu import compiler
        x, started, optimized = np.eye(9, dtype="f"), threading.Event(), compiler.optimized
        compiler.optimized = lambda unit: started.set() or optimized(unit)
        threading.Thread(target=nk.rms_norm, args=(x, 9)).start()
        started.wait()
        time.sleep(0.1)
        if not (child := os.fork()):
            signal.alarm(120)
            peaks = nk.rms_norm(x, 9).max(), nk.renorm(x, 2, 0, 1).max()
            os._exit(0 if np.allclose(peaks, [3, 1]) else 1)
        assert os.waitpid(child, 0)[1] == 0
    """
    python(code, NORMKIT_CACHE_DIR=tmp_path)


def count_compilations(**environment):
    command = [sys.executable, "-c", "if True:" + COUNT_COMPILATIONS]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return int(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


@pytest.mark.parametrize("processes", [2, breadth.slow(8)])
def test_several_processes_fill_an_empty_cache_once(processes, tmp_path):
    count = functools.partial(count_compilations, NORMKIT_CACHE_DIR=tmp_path)
    with concurrent.futures.ThreadPoolExecutor(processes) as threads:
        assert sum(threads.map(lambda _: count(), range(processes))) == UNITS


def test_an_install_is_never_written_to_and_an_upgrade_runs_no_stale_kernel(python, tmp_path):
    install = tmp_path / "site" / "normkit"
    shutil.copytree(Path(normkit.__file__).parent, install, ignore=lambda *_: ["__pycache__"])
    files = set(install.rglob("*"))
    places = {"PYTHONPATH": install.parent, "NORMKIT_CACHE_DIR": tmp_path / "cache"}
    code = "import normkit.numpy as nk; print(nk.renorm([[4.0]], 2, 0, 1)[0, 0])"
    for path in files:
        path.chmod(0o555)
    assert python(code, PYTHONDONTWRITEBYTECODE=1, **places) == "1.0"
    assert set(install.rglob("*")) == files
    for path in files:
        path.chmod(0o755)
    helper = install / "_cpu/kernels/slices.py"
    helper.write_text(helper.read_text().replace("at.x * at.scale", "at.x * at.scale * 2"))
    assert python(code, **places) == "2.0"


@pytest.mark.parametrize(
    "count", [breadth.slow(6000), pytest.param(100_000, marks=pytest.mark.huge)]
)
def test_ever_changing_shapes_leave_memory_flat_and_compile_nothing(count, python):
    python(f"""
        import gc, sys, resource, torch, normkit.torch.functional as F
        from normkit._cpu import compiler
        def call(i):
            x = torch.ones(2 + i % 47, 2 + 2 * (i // 47 % 23), 48 + i // 1081, requires_grad=True)
            y = [
                lambda: F.group_norm(x, 2),
                lambda: F.instance_norm(x),
                lambda: F.batch_norm(x, None, None, training=True),
                lambda: F.layer_norm(x, x.shape[-1]),
                lambda: F.rms_norm(x, x.shape[-1]),
                lambda: F.local_response_norm(x, 3),
                lambda: F.renorm(x, 2, 0, 1.0),
                lambda: F.weight_norm(x, torch.ones(len(x))),
            ][i % 8]()
            y.backward(y)
        def state():
            gc.collect()
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            return len(compiler._engines), sys.getallocatedblocks(), peak
        for i in range(3000):
            call(i)
        before = state()
        for i in range(3000, {count}):
            call(i)
        kernels, blocks, kibibytes = (new - old for new, old in zip(state(), before))
        assert kernels == 0 and blocks < 3000 and kibibytes < 32 << 10, (kernels, blocks, kibibytes)
    """)
