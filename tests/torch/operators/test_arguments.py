"""The functions take the odd arguments that PyTorch's take, and name the ones that they reject."""

import pytest
import torch
import torch.nn.functional as native
from torch import nn
from torch.testing import assert_close

import normkit.torch as nk
import normkit.torch.functional as F


@pytest.fixture
def x():
    return torch.randn(2, 4, 6, 6, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(
    "call",
    [
        lambda M, x, n: M.group_norm(x, 2, eps=n),
        lambda M, x, n: M.layer_norm(x, [6], eps=n),
        lambda M, x, n: M.batch_norm(x, torch.zeros(4), torch.ones(4), None, None, True, n, 0.5),
        lambda M, x, n: (F if M is F else torch).renorm(x, 2, 0, n),
        lambda M, x, n: M.batch_norm(x, None, None, x[:1, :, :1, :1].clone(), training=True),
    ],
)
def test_what_pytorch_lets_pass(call, x, launches):
    for number in torch.tensor(0.25), torch.tensor(0.5):
        assert_close(call(F, x, number), call(native, x, number))
    assert len(launches) == 2


def test_batch_norm_of_nothing():
    arguments = torch.zeros(0), torch.zeros(3), torch.ones(3)
    assert_close(F.batch_norm(*arguments), native.batch_norm(*arguments))


def test_an_expanded_running_statistic_is_refused_before_the_other_changes(x):
    mean = torch.zeros(4)
    with pytest.raises(RuntimeError, match="running_var"):
        F.batch_norm(x, mean, torch.ones(1).expand(4), training=True)
    assert not mean.any()


def test_errors_name_the_users_argument(x):
    with pytest.raises(TypeError, match="use_input_stats is 1"):
        F.instance_norm(x, use_input_stats=1)
    with pytest.raises(ValueError, match=r"n_power_iterations is 1000000000000, expected .*100"):
        nk.parametrizations.spectral_norm(nn.Linear(2, 2), n_power_iterations=10**12)


@pytest.mark.parametrize("way", ["kernel", "formula", "second derivative"])
def test_a_window_of_a_billion_channels(way, x):
    def ours(x):
        return F.local_response_norm(x, 10**9, alpha=1e9)

    def true(x):
        return x * (1 + x.square().sum(1, keepdim=True)) ** -0.75

    def found(function):
        if way == "formula":
            return torch.func.jvp(function, (x,), (x,))
        y = function(x.requires_grad_())
        return y, torch.autograd.grad(y, x, x, create_graph=way != "kernel")

    assert_close(found(ours), found(true))
