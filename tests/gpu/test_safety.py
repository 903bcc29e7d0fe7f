"""Kernels that are wrong, or cannot be built, give way to PyTorch's operators with one warning."""

import copy
import functools
import gc
import time
from concurrent.futures import ThreadPoolExecutor

import cases
import numpy as np
import pytest
import stand_in
import torch
import torch.nn.functional as native
import triton
from cases import assert_accurate
from torch_cases import expected, results

import normkit.torch as nk
import normkit.torch.functional as F
from normkit import _devices
from normkit._command import info
from normkit._core import dispatch
from normkit._gpu import program
from normkit.torch._kernels import routes
from normkit.torch._kernels.memory import TorchMemory

MEMORY = TorchMemory(torch.device("cpu"))


@pytest.fixture
def routed(driver, monkeypatch):
    """New calls ask whether the stand-in has been rejected, as those on a card do."""
    monkeypatch.setattr(routes, "why_unsupported", lambda x: _devices.faults.get(MEMORY))


@pytest.fixture
def unbuildable(driver, without_self_check, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("ptxas fatal")

    return lambda: monkeypatch.setattr(triton.JITFunction, "warmup", refuse)


def step(library, x, weight):
    y = library.layer_norm(x, [64], weight)
    return y, *torch.autograd.grad(y, (x, weight), x.detach().cos())


def layer_norm_inputs():
    return torch.randn(8, 64, requires_grad=True), torch.randn(64, requires_grad=True)


def test_a_card_that_computes_nothing_is_rejected(driver, routed):
    inputs = layer_norm_inputs()
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1].copy()
    with pytest.warns(RuntimeWarning, match="layer_norm in float32 came out wrong") as warned:
        found = [step(F, *inputs) for _ in range(2)]
    torch.testing.assert_close(found, [step(native, *inputs)] * 2)
    assert len(warned) == 1
    assert [name for name, *_ in driver.launches] == ["forward", "backward", "add_up"]
    assert found[1][0].grad_fn.name() == "NativeLayerNormBackward0"
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert np.array_equal(np.random.get_state()[1], numpy_state)
    assert "came out wrong" in nk.explain(torch.nn.LayerNorm(64), inputs[0])


@pytest.mark.parametrize("spoiled", [None, "y", "dx", "dweight"])
def test_the_check_sees_each_pass_and_runs_once(spoiled, driver, monkeypatch):
    def simulate(self, arrays):
        """A card that computes layer norm, but for one value."""
        calls.append(self)
        leaves = [arrays[name].detach().requires_grad_() for name in ("x", "t0", "t1")]
        with torch.enable_grad():
            found = {"y": native.layer_norm(leaves[0], [768], *leaves[1:])}
        if "dy" in arrays:
            gradients = torch.autograd.grad(found["y"], leaves, arrays["dy"])
            found = dict(zip(("dx", "dt0", "dt1"), gradients, strict=True))
        for name, values in found.items():
            is_spoiled = name.replace("t0", "weight") == spoiled
            arrays[name].copy_(values.detach()).view(-1)[-1] += 0.1 if is_spoiled else 0

    calls, weight = [], torch.ones(768)
    monkeypatch.setattr(program.Program, "__call__", simulate)
    if spoiled:
        with pytest.warns(RuntimeWarning, match=rf"\({spoiled} is off"):
            F.layer_norm(torch.randn(3, 768), 768, weight, weight)
    for rows in 4, 5:
        F.layer_norm(torch.randn(rows, 768), 768, weight, weight)
    assert len(calls) == (2 if spoiled else 4) and bool(_devices.faults) == bool(spoiled)


def failing_once(function, error):
    errors = [copy.copy(error)]  # Its traceback would keep kernels alive beyond the test.

    def stand_in_for_function(*arguments):
        if errors:
            raise errors.pop()
        return function(*arguments)

    return stand_in_for_function


FULL_DRIVER = RuntimeError("Triton Error [CUDA]: out of memory")


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB"), MemoryError()],
    ids=["PyTorch's", "Paddle's"],
)
def test_a_check_that_runs_out_of_memory_is_repeated(error, driver, routed, monkeypatch):
    monkeypatch.setattr(TorchMemory, "from_numpy", failing_once(TorchMemory.from_numpy, error))
    inputs = layer_norm_inputs()
    with pytest.raises(type(error)):
        step(F, *inputs)
    assert not _devices.faults and not driver.launches
    with pytest.warns(RuntimeWarning, match="came out wrong"):  # The stand-in computes nothing.
        step(F, *inputs)


def test_a_rehearsal_that_runs_out_of_memory_is_repeated(driver, monkeypatch):
    ask = functools.partial(_devices.why_gpu_unsupported, MEMORY)
    monkeypatch.setattr(routes, "why_gpu_index_unsupported", lambda _: ask())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A card")
    driver.utils.load_binary = failing_once(driver.utils.load_binary, FULL_DRIVER)
    assert "out of memory" in info._gpus()["GPU 0"]
    assert ask() is None and len(driver.launches) == 1


def test_a_kernel_that_finds_no_memory_is_loaded_by_the_next_call(driver, without_self_check):
    driver.utils.load_binary = failing_once(driver.utils.load_binary, FULL_DRIVER)
    x = torch.randn(8, 64)
    with pytest.raises(RuntimeError, match="out of memory"):
        F.rms_norm(x, 64)
    F.rms_norm(x, 64)
    assert not _devices.faults and driver.loaded == ["forward"] and len(driver.launches) == 1


def test_no_check_runs_during_graph_capture(driver, monkeypatch):
    monkeypatch.setattr(TorchMemory, "is_capturing", lambda _: True)
    inputs = layer_norm_inputs()
    with pytest.warns(RuntimeWarning, match="during graph capture"):
        torch.testing.assert_close(step(F, *inputs), step(native, *inputs))
    assert not driver.launches


@pytest.mark.parametrize("case", cases.ONE_PER_KERNEL, ids=str)
def test_kernels_that_cannot_be_built(case, unbuildable):
    unbuildable()
    arrays, dy = case.arrays()
    with pytest.warns(RuntimeWarning, match="cannot build a kernel.*ptxas fatal") as warned:
        assert_accurate(results(case, arrays, dy), expected(case, arrays, dy))
    assert len(warned) == 1


def test_a_backward_kernel_that_cannot_be_built(driver, unbuildable):
    x, weight = layer_norm_inputs()
    y = F.layer_norm(x, [64], weight)
    unbuildable()
    with pytest.warns(RuntimeWarning, match="backward: ptxas fatal"):
        found = torch.autograd.grad(y, (x, weight), x.detach().cos())
    torch.testing.assert_close(found, step(native, x, weight)[1:])
    assert [name for name, *_ in driver.launches] == ["forward"]


@pytest.mark.parametrize("training", [False, True])
def test_custom_operators_fall_back_with_running_statistics(training, unbuildable, monkeypatch):
    def run(library):
        running = torch.arange(6.0), torch.arange(6.0) + 1
        y = library.batch_norm(x, *running, weight, training=training)
        return y, running, torch.autograd.grad(y, (x, weight), x.detach().cos())

    unbuildable()
    dispatch.clear()
    monkeypatch.setattr(routes, "choose", lambda *_: routes.COMPILED)
    x, weight = torch.randn(3, 6, 5, requires_grad=True), torch.randn(6, requires_grad=True)
    with pytest.warns(RuntimeWarning, match="cannot build"):
        torch.testing.assert_close(run(F), run(native))


@pytest.mark.filterwarnings("ignore:normkit takes")
def test_a_result_is_rebuilt_without_kernels(unbuildable):
    unbuildable()
    x, weight = layer_norm_inputs()
    y, total = F.add_layer_norm(x, x.cos(), 64, weight)
    with torch.no_grad():
        kept = {"x": total, "t1": weight, "statistics": y.grad_fn.statistics}
        rebuilt = y.grad_fn.call.rebuild(kept)
    torch.testing.assert_close(rebuilt, native.layer_norm(x + x.cos(), [64], weight))


@pytest.mark.slow
def test_the_halves_of_a_split_call_fall_back(unbuildable):
    unbuildable()
    x, weight = torch.randn(2, 6, 50), torch.randn(6, requires_grad=True)
    with pytest.warns(RuntimeWarning, match="cannot build"):
        y = F.group_norm(x, 2, weight, statistics=F.group_statistics(x, 2))
    found, true = (
        (y, *torch.autograd.grad(y, weight, x)) for y in (y, torch.group_norm(x, 2, weight))
    )
    torch.testing.assert_close(found, true)


def test_first_calls_in_two_threads_load_one_kernel(driver, without_self_check):
    load = driver.utils.load_binary
    driver.utils.load_binary = lambda *arguments: time.sleep(0.05) or load(*arguments)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rows: F.rms_norm(torch.randn(rows, 64), 64), [8, 9]))
    assert (
        driver.loaded == ["forward"] and [name for name, *_ in driver.launches] == ["forward"] * 2
    )


def test_a_call_keeps_its_kernel_loaded(driver, without_self_check):
    x = torch.randn(8, 64)
    F.rms_norm(x, 64)
    stand_in.forget_kernels()
    gc.collect()
    F.rms_norm(x, 64)
    assert driver.loaded == ["forward"] and not driver.unloaded
