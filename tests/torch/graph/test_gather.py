"""Many weight norms as one call, which nobody can tell from PyTorch's many."""

import copy

import breadth
import pytest
import torch
from graphs import compiled, fused
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import normkit.torch as nk
from normkit._cpu.gathered import Gathered
from normkit.torch._graph import gather


@pytest.fixture
def gathered(monkeypatch):
    """How many runs each gathered launch had."""
    seen, launch = [], Gathered.launch

    def record(self, arguments):
        seen.append(len(self.runs))
        return launch(self, arguments)

    monkeypatch.setattr(Gathered, "launch", record)
    return seen


def stack(count=4, wrap=weight_norm):
    layers = [wrap(nn.Conv1d(3 + i, 4 + i, 1 + 2 * (i % 3), padding=i % 3)) for i in range(count)]
    return nn.Sequential(*layers).double()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = stack(2), stack(2)

    def forward(self, x):
        return self.first(x), self.second(x)


def signal():
    return torch.randn(2, 3, 9, dtype=torch.float64)


def assert_same_gradients(model, twin):
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-11, atol=1e-11)


def assert_trains_alike(model, twin, step=lambda run, x: run(x).square().sum().backward()):
    x = signal()
    step(compiled(model), x)
    step(twin, x)
    assert_same_gradients(model, twin)


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize(
    "wrap", [weight_norm, nk.parametrizations.weight_norm, breadth.slow(nn.utils.weight_norm)]
)
def test_one_launch_each_way(wrap, gathered, launches, findings):
    model, twin = stack(wrap=wrap), stack()
    twin.load_state_dict(model.state_dict())
    assert_trains_alike(model, twin)
    assert gathered == [4, 4] and not launches
    assert fused(findings) == ["gathered weight_norm"] * 4


@pytest.mark.parametrize("dtype", [torch.float32, breadth.slow(torch.bfloat16)], ids=str)
def test_the_bits_are_those_of_single_calls(dtype, gathered, two_torch_threads):
    """For any axis and for a slice beyond float32's range, with threads that share small runs."""
    shapes = [(64, 64, 11), (1, 32, 7), (300, 70), (32, 32, 3), (90, 700), (7, 5)]
    dims = [0, 0, 0, 0, 1, -1]
    directions = [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]
    gains = [
        nn.Parameter(torch.norm_except_dim(v.detach(), 2, dim).cos())
        for v, dim in zip(directions, dims, strict=True)
    ]

    def weights():
        return [nk.functional.weight_norm(*each) for each in zip(directions, gains, dims)]  # noqa: B905

    def both_passes(run):
        found = run()
        upstream = [weight.detach().sin() for weight in found]
        return *found, *torch.autograd.grad(found, [*directions, *gains], upstream)

    fast = compiled(weights)
    for factor in 1, 1e25:
        directions[2].data[5] *= factor
        torch.testing.assert_close(both_passes(fast), both_passes(weights), rtol=0, atol=0)
    assert len(gathered) == 4 and min(gathered) >= 4


def test_frozen_layers_get_no_gradient(gathered):
    model = stack(6)
    model[1].requires_grad_(False), model[4].requires_grad_(False)
    model[2].parametrizations.weight.original0.requires_grad_(False)
    assert_trains_alike(model, copy.deepcopy(model))
    assert gathered == [3, 2, 3]


def test_unused_layers_get_no_gradient(gathered):
    model = Branches()
    assert_trains_alike(model, copy.deepcopy(model), lambda run, x: run(x)[1].sum().backward())
    assert gathered == [4] and model.first[0].parametrizations.weight.original1.grad is None


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_the_hook_of_an_unused_parameter_is_not_called(register):
    model, calls = Branches(), []
    fast = compiled(model)
    fast(signal())
    getattr(model.first[0].parametrizations.weight.original1, register)(calls.append)
    fast(signal())[1].sum().backward()
    assert not calls


def test_two_losses_with_a_step_between_them(gathered):
    def step(run, x):
        first, second = run(x)
        first.sum().backward()
        torch.optim.SGD(run.first.parameters(), lr=0.1).step()
        second.sum().backward()

    model = Branches()
    assert_trains_alike(model, copy.deepcopy(model), step)
    assert gathered == [4]


def test_a_changed_parameter_is_an_error(gathered):
    model = stack()
    y = compiled(model)(signal())
    with torch.no_grad():
        model[2].parametrizations.weight.original1.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    assert gathered == [4]


def test_a_gradient_penalty(gathered):
    def step(run, x):
        gradients = torch.autograd.grad(
            run(x).square().sum(), [*run.parameters()], create_graph=True
        )
        sum(each.square().sum() for each in gradients).backward()

    model = stack()
    twin = copy.deepcopy(model)
    for layer in twin:  # PyTorch's fused weight norm has a wrong second derivative.
        layer.parametrizations.weight[0].forward = lambda g, v: (
            g * v / v.norm(dim=(1, 2), keepdim=True)
        )
    assert_trains_alike(model, twin, step)
    assert gathered[0] == 4


def test_a_layer_that_runs_twice(gathered):
    class Twice(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * super().forward(x.cos())

    model = Twice(*stack(2))
    assert_trains_alike(model, copy.deepcopy(model))
    assert gathered == [4, 4]


def test_no_norm_moves_past_a_change_of_a_parameter(gathered):
    v, g = nn.Parameter(torch.randn(4, 6)), nn.Parameter(torch.randn(4, 1))

    def weights(alias):
        before = [torch._weight_norm(v, g, 0) for _ in range(2)]
        alias.neg_()
        return *before, *[torch._weight_norm(v, g, 0) for _ in range(3)]

    with torch.no_grad():
        found = compiled(weights)(g.detach()[:])
    torch.testing.assert_close(found[0], -found[-1])
    assert gathered == [2, 3]


def test_a_call_has_a_bounded_size(gathered, monkeypatch):
    monkeypatch.setattr(gather, "_MOST_BYTES", 2 * 8 * 8 * 8)
    model = nn.Sequential(*[weight_norm(nn.Linear(8, 8)) for _ in range(6)]).double()
    x = torch.randn(2, 8, dtype=torch.float64)
    torch.testing.assert_close(compiled(model)(x), model(x))
    assert gathered == [2, 2, 2]


def test_parameters_that_are_replaced_or_strided(gathered):
    model = stack()
    fast, x = compiled(model), signal()
    fast(x)
    v = model[1].parametrizations.weight.original1
    v.data = torch.randn_like(v)
    torch.testing.assert_close(fast(x), model(x))
    assert gathered == [4, 4]
    v.data = torch.randn(*v.shape, 2, dtype=v.dtype)[..., 0]
    torch.testing.assert_close(fast(x), model(x))


@pytest.mark.slow
def test_under_distributed_data_parallel_with_unused_layers(process_group, gathered):
    model = Branches()
    twin, x = copy.deepcopy(model), signal()
    wrapped = nn.parallel.DistributedDataParallel(compiled(model), find_unused_parameters=True)
    for _ in range(2):
        wrapped(x)[1].sum().backward()
        twin(x)[1].sum().backward()
    assert_same_gradients(model, twin)
    assert gathered
