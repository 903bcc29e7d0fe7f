"""The back end takes a renorm that changes its input to the kernel that works in place."""

import pytest
import torch
from graphs import compiled, fused
from torch import nn

from normkit.torch import functional

WAYS = {
    "method": lambda table: table.renorm_(2, 0, 3.0),
    "keywords": lambda table: table.renorm_(p=2, dim=0, maxnorm=3.0),
    "data": lambda table: table.data.renorm_(2, 0, 3.0),
    "copied back": lambda table: table.copy_(torch.renorm(table, 2, 0, 3.0)),
    "normkit's": lambda table: functional.renorm(table, 2, 0, 3.0, inplace=True),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_parameter_is_clipped_where_it_lies(way, findings, launches):
    table = nn.Parameter(torch.randn(50, 8))
    true, address = table.detach().renorm(2, 0, 3.0), table.data_ptr()
    with torch.no_grad():
        result = compiled(WAYS[way])(table)
    torch.testing.assert_close(table.detach(), true)
    assert result.data_ptr() == address
    assert fused(findings) == ["renorm in place"] and len(launches) == 1


def test_readers_before_and_after_see_their_own_values(findings):
    def function(table):
        before = torch.nn.functional.layer_norm(table, [8])
        table[10:].renorm_(1, 1, 2.0)
        return before * table

    table = torch.randn(50, 8)
    twin = table.clone()
    torch.testing.assert_close((compiled(function)(table), table), (function(twin), twin))
    assert "renorm in place" in fused(findings)


def test_a_gradient_passes_through_it():
    def function(x):
        h = x * 2
        alias = h[1:]
        h.renorm_(2, 0, 3.0)
        return alias.sin()

    x = torch.randn(5, 8, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(compiled(function), x)


def test_a_copy_made_without_gradients_passes_none():
    def function(x):
        h = x * 2
        with torch.no_grad():
            clipped = h.renorm(2, 0, 1.0)
        return h.copy_(clipped)

    x = torch.randn(5, 8, requires_grad=True)
    assert not torch.autograd.grad(compiled(function)(x).sin().sum(), x)[0].any()


def test_a_channels_last_tensor_stays_so(any_region_pays):
    def function(x, w):
        return torch.conv2d(torch.conv2d(x, w).renorm_(2, 1, 1.0), w)

    x = torch.randn(2, 4, 8, 8).to(memory_format=torch.channels_last)
    w = torch.randn(4, 4, 3, 3)
    torch.testing.assert_close(compiled(function)(x, w), function(x, w), check_stride=True)
