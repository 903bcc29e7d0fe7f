"""The least that must work on each platform. The short runs of `.ci` have these."""

import cases
import layer_cases
import numpy as np
import pytest
import shares
from numpy_cases import results

import normkit
from normkit import _ops
from normkit._core import expression
from normkit._core.fusion import Fusion
from normkit._devices.layer_samples import LAYER_SAMPLES
from normkit.numpy import _bridge

# Each family of kernels and each dtype. The first two ended the process on Windows.
CALLS = [
    (cases.group_norm((70, 48), 2), "float16"),
    (cases.renorm((7, 133), 3, 0), "float32"),
    (cases.group_norm((2, 12, 37, 5), 3, "silu", mean=100), "float32"),
    (cases.group_norm((2, 38, 11), 2, "gelu", channels_last=True), "bfloat16"),
    (cases.lrn((2, 9, 37), 5), "float64"),
]


@pytest.mark.parametrize(("case", "dtype"), CALLS, ids=str)
def test_kernels_match_the_reference(case, dtype, launches):
    arrays, dy = case.arrays(dtype)
    cases.assert_accurate(results(case, arrays, dy), case.expected(arrays, dy), dtype)
    assert len(launches) == case.launches


def test_the_convolution_matches_the_reference(launches):
    layer_cases.assert_accurate(LAYER_SAMPLES[1])
    assert launches[-1].run.kernel.name == "convolution.forward"


def test_a_kernel_reaches_the_c_library(launches):
    """Only the library's sine and cosine serve the large arguments."""
    x, operand = np.geomspace(1e-3, 1e30, 99, dtype="f"), expression.operand("x")
    attributes = {"axis": (1,), "expressions": Fusion(operand, expression.apply("sin", operand))}
    y, pullback = _bridge.vjp(_ops.Map, {"x": x[None, None]}, ["x"], attributes)
    (dx,) = pullback(np.ones_like(y))
    cases.assert_accurate([y[0, 0], dx[0, 0]], [np.sin(x, dtype="d"), np.cos(x, dtype="d")])
    assert len(launches) == 2


def test_threads_give_the_same_bits(monkeypatch):
    case = cases.group_norm((1, 6, 40001), 1, "silu")
    with shares.counting_threads() as threads:
        alone = results(case, *case.arrays())
        monkeypatch.setattr(normkit._threads, "_count", 3)
        together = results(case, *case.arrays())
    for found, true in zip(together, alone, strict=True):
        assert np.array_equal(found, true)
    assert threads == [1, 1, 3, 3]


def test_pytorch_trains_a_model_through_the_back_end(two_torch_threads):
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(3, 12, 3), nn.GroupNorm(3, 12), nn.SiLU(), nn.Conv1d(12, 3, 3))
    x = torch.randn(2, 3, 4000)

    def step(forward):
        y = forward(x)
        return y, torch.autograd.grad(y.square().mean(), list(model.parameters()))

    with shares.counting_threads() as threads:
        found = step(torch.compile(model, backend="normkit"))
    torch.testing.assert_close(found, step(model), rtol=1e-4, atol=1e-5)
    assert max(threads) == 2
