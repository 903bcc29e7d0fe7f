"""Renorm in place gives the same bits, and leaves alone what is within the limit."""

import math
import mmap

import numpy as np
import pytest
import torch

import normkit.numpy as nk
import normkit.torch.functional as F


def table(shape, axis):
    """Every third slice is far over a limit of 1, and the others far under it."""
    x = np.random.default_rng(0).standard_normal(shape, "f") * np.float32(1e-6)
    np.moveaxis(x, axis, 0)[::3] *= 1e7
    return x


@pytest.mark.parametrize("p", [2, 1, 3, math.inf])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((700, 301), 0), ((700, 301), 1), ((4, 70001), 0), ((3, 50, 131), 1), ((1031, 5), 1)],
    ids=str,
)
def test_the_same_bits_as_a_new_result(shape, axis, p, launches):
    x = table(shape, axis)
    tensor = torch.from_numpy(x.copy())
    true, true_tensor = nk.renorm(x, p, axis, 1.0), F.renorm(tensor, p, axis, 1.0)
    assert not np.array_equal(x, true)
    assert nk.renorm(x, p, axis, 1.0, out=x) is x and np.array_equal(x, true)
    assert F.renorm(tensor, p, axis, 1.0, inplace=True) is tensor and tensor._version == 1
    assert torch.equal(tensor, true_tensor) and len(launches) == 4


def test_rows_within_the_limit_are_not_written(tmp_path):
    """A private map shows later changes to its file, but for the pages that were written."""
    x = table((12, mmap.PAGESIZE // 4), 0)
    path = tmp_path / "table"
    path.write_bytes(x.tobytes())
    private, shared = (np.memmap(path, "f", mode, shape=x.shape) for mode in ("c", "r+"))
    nk.renorm(private, 2, 0, 1.0, out=private)
    shared[:] = 7
    assert (private == 7).all(1).tolist() == [row % 3 != 0 for row in range(12)]


@pytest.mark.parametrize(("extreme", "limit"), [(1e25, 1e-6), (1e8, 1e-30)])
def test_a_repeat_in_float64_scales_no_row_twice(extreme, limit):
    x = torch.from_numpy(table((700, 301), 0))
    x[0] *= extreme
    true = torch.renorm(x.double(), 2, 0, limit)
    found = F.renorm(x, 2, 0, limit, inplace=True)
    torch.testing.assert_close(found.double(), true, rtol=1e-6, atol=1e-44)


def test_a_parameter_needs_no_grad_and_a_strided_one_is_written_through():
    weight = torch.nn.Parameter(torch.from_numpy(table((9, 10), 0)))
    with pytest.raises(ValueError, match="inplace is True, expected False: input needs a gradient"):
        F.renorm(weight, 2, 0, 1.0, inplace=True)
    true = weight.detach().clone()
    true[:, ::2].renorm_(2, 0, 1.0)
    with torch.no_grad():
        F.renorm(weight[:, ::2], 2, 0, 1.0, inplace=True)
    torch.testing.assert_close(weight.detach(), true)
