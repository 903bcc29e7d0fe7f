"""The norms that add a residual first, and return the sum too."""

import cases
import pytest
import torch
from cases import assert_accurate
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import normkit.numpy as nk
import normkit.torch.functional as F
from normkit import _reference


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_the_sum_and_its_gradient(name, launches):
    case = cases.rows(f"add_{name}", (3, 19))
    arrays, dy = case.arrays()
    found, true = (
        [*pair, *pullback(dy, dy[::-1])]
        for vjp in (getattr(nk, f"add_{name}_vjp"), getattr(_reference, f"add_{name}"))
        for pair, pullback in [case.call(vjp, arrays)]
    )
    assert_accurate(found, true)
    assert len(launches) == 2

    def function(x, residual, *parameters):
        return getattr(F, f"add_{name}")(x, residual, 19, *parameters)

    tensors = [torch.from_numpy(array).double().requires_grad_() for array in arrays]
    assert gradcheck(function, tensors, fast_mode=True)
    assert gradgradcheck(function, tensors, fast_mode=True)
    assert gradcheck(function, [tensors[0].detach(), *tensors[1:]], fast_mode=True)


def test_autocast_accepts_what_its_layers_give():
    x, low = torch.randn(2, 4, 8), torch.randn(2, 4).bfloat16()
    with torch.autocast("cpu"):
        assert F.add_rms_norm(x.bfloat16(), x, 8)[1].dtype == torch.float32
        assert_close(
            F.group_norm(x, 2, modulation=(low, low)),
            F.group_norm(x, 2, modulation=[low.float()] * 2),
        )
