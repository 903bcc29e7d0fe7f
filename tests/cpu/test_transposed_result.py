"""Channels-last instance norm, whose result is planar in PyTorch."""

import breadth
import cases
import chains
import expressions
import numpy as np
import pytest
import torch
from cases import assert_accurate
from torch_cases import differentiate, expected, function_of, leaves, to_array, to_tensor

import normkit.torch as nk
from normkit._core.slots import CHANNELS, ELEMENTS
from normkit._cpu.kernels import transpose
from normkit._cpu.program import Program

# Whole samples, bands of channels, and pieces of positions, with remainders under a square's side.
SHAPES = [(17, 24, 9, 11), (2, 1100, 5, 7), (1, 8, 97, 101), (2, 45, 3, 515), (3, 1027, 3, 43)]
CASES = [
    *(cases.instance_norm(shape, channels_last=True) for shape in SHAPES),
    cases.instance_norm(SHAPES[0], activation="silu", channels_last=True, extras=("shortcut",)),
    cases.instance_norm(SHAPES[0], activation="gelu", channels_last=True),
    cases.instance_norm(SHAPES[3], training=False, channels_last=True),
]


@pytest.fixture
def kernels(monkeypatch):
    seen, launch = [], Program.launch
    monkeypatch.setattr(
        Program, "launch", lambda own, *rest: seen.append(own.run.kernel) or launch(own, *rest)
    )
    return seen


@pytest.mark.parametrize("dtype", breadth.slow_after(1, ["float32", "bfloat16", "float64"]))
@pytest.mark.parametrize("case", CASES, ids=str)
def test_neither_pass_copies_for_either_layout_of_the_gradient(case, dtype, kernels):
    arrays, dy = case.arrays(dtype)
    true = expected(case, arrays, dy)
    for upstream in dy, np.ascontiguousarray(dy), dy:
        found = differentiate(function_of(case), leaves(arrays), to_tensor(upstream))
        assert found[0].is_contiguous()
        assert_accurate(map(to_array, found), true, dtype)
    assert len(kernels) == 6 and transpose.KERNEL not in kernels


def test_another_gradient_is_written_while_dx_replaces_the_transposed_dy(kernels):
    """A row of 43 channels ends with a vector that overlaps what has just been overwritten."""
    case = expressions.Case(
        "instance",
        "normalized",
        before=("mul", "x", "t0"),
        roles=(ELEMENTS,),
        shape=(2, 43, 1027),
        channels_last=True,
    )
    expressions.check(case, call=lambda tensors: case.call(tensors, order=(0, 1, 2)))
    assert len(kernels) == 2 and transpose.KERNEL not in kernels


def test_parameter_gradients_alone_and_a_rebuilt_result():
    arrays, dy = CASES[0].arrays()
    tensors, scale = [to_tensor(arrays[0]), *leaves(arrays[1:])], torch.ones(()).requires_grad_()
    with nk.recompute():
        y = function_of(CASES[0])(*tensors) * scale
    y.backward(to_tensor(np.ascontiguousarray(dy)))
    true = expected(CASES[0], arrays, dy)
    assert_accurate([to_array(tensor.grad) for tensor in tensors[1:]], true[2:])
    np.testing.assert_allclose(scale.grad, (true[0] * dy).sum(), rtol=1e-4)


def test_the_last_channels_of_a_row_are_read_before_they_are_overwritten():
    """The upstream gradient waits in the place of dx, and a row's last vector overlaps."""
    case = cases.instance_norm(SHAPES[0], channels_last=True, extras=("offset",))
    arrays, dy = case.arrays()
    found = differentiate(function_of(case), leaves(arrays), to_tensor(np.ascontiguousarray(dy)))
    chains.assert_accurate(case, map(to_array, found), expected(case, arrays, dy), "float32")


@pytest.mark.parametrize("kind", ["batch", "frozen"])
def test_batch_norm_writes_a_planar_result_itself(kind, kernels):
    after = "silu", ("add", ("mul", "normalized", "t0"), "t1")
    case = expressions.Case(
        kind, after, roles=(CHANNELS,) * 2, shape=(5, 24, 301), channels_last=True
    )

    def planar(tensors):
        results = case.call(tensors, order=(0, 1, 2))
        assert results[0].is_contiguous()
        return results

    expressions.check(case, torch.float32, call=planar)
    assert len(kernels) == 2 and transpose.KERNEL not in kernels
