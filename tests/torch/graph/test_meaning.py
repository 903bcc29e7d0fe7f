"""Programs whose values, dtypes, strides, gradients or side effects a rewrite could change."""

import copy

import pytest
import torch
import torch.nn.functional as F
from graphs import compiled, fused
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_models import Block

import normkit.torch as nk


def test_batch_norm_of_a_transposed_tensor_has_eagers_strides(launches):
    norm, x = nn.BatchNorm1d(4), torch.randn(2, 6, 4).mT
    assert_close(compiled(norm)(x), norm(x), check_stride=True)
    assert len(launches) == 1


def test_a_residual_sum_of_transposed_tensors_has_eagers_strides(launches):
    def function(x, r):
        h = x + r
        return F.layer_norm(h, [6]), h

    x, r = torch.randn(2, 2, 6, 4).mT
    assert_close(compiled(function)(x, r), function(x, r), check_stride=True)
    assert len(launches) == 1


def test_a_rounding_to_float8_stays(launches):
    def function(x):
        return F.rms_norm(x, [8]).to(torch.float8_e4m3fn).float()

    x = torch.randn(3, 8)
    assert torch.equal(compiled(function)(x), function(x)) and len(launches) == 1


@pytest.mark.parametrize(("shape", "calls"), [((3, 4, 4), 0), ((2, 3, 4, 4), 1)])
def test_given_statistics_broadcast_and_may_have_no_variance(shape, calls, launches):
    def function(x, mean, variance):
        return (x - mean) / variance.sqrt()

    inputs = torch.randn(shape), torch.randn(1, 3, 1, 1), torch.arange(3.0).view(1, 3, 1, 1)
    found = compiled(function)(*inputs)
    assert_close(found, function(*inputs))
    assert found[:, 0].isinf().all() and len(launches) == calls


def _after_a_sum(x, r, weight):
    h = x + r
    return F.layer_norm(h, [8], weight), h


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_hook_on_a_residual_sum_sees_the_norms_gradient(is_inside, launches):
    def double(gradient):
        return 2 * gradient

    def hooked_inside(x, r, weight):
        h = x + r
        h.register_hook(double)
        return F.layer_norm(h, [8], weight), h.sin()

    def gradient(function):
        y, h = function(x, r, weight)
        if not is_inside:
            h.register_hook(double)
        return torch.autograd.grad((y * r).sum() + h.sum(), x)

    x, r, weight = torch.randn(3, 8, requires_grad=True), torch.randn(3, 8), torch.randn(8)
    function = hooked_inside if is_inside else _after_a_sum
    assert_close(gradient(compiled(function)), gradient(function))
    assert len(launches) == 2


def test_a_residual_sum_needs_no_gradient_if_only_the_weight_does(findings):
    y, h = compiled(_after_a_sum)(*torch.randn(2, 3, 8), torch.ones(8, requires_grad=True))
    assert (y.requires_grad, h.requires_grad) == (True, False)
    assert fused(findings) == ["layer_norm + add"]


def test_what_is_only_compared_gets_no_gradient():
    x, z = (torch.randn(3, 8, requires_grad=True) for _ in range(2))
    compiled(lambda x, z: torch.where(z > 0, F.layer_norm(x, [8]), 0.0))(x, z).sum().backward()
    assert x.grad is not None and z.grad is None


def test_an_embedding_may_change_its_table(launches):
    def function(table, rows):
        y = F.layer_norm(table, [8])
        looked_up = F.embedding(rows, table, max_norm=1)
        return y + table, looked_up

    table, rows = torch.randn(3, 8), torch.tensor([0, 2])
    assert_close(compiled(function)(table.clone(), rows), function(table.clone(), rows))
    assert len(launches) == 1


def test_inputs_may_overlap_in_a_later_call(findings):
    def function(x, z):
        y = F.layer_norm(x, [8])
        z.mul_(z)
        return y.sin()

    ours, x = compiled(function), torch.randn(3, 8)
    ours(x.clone(), x.clone())
    first, second = x.clone(), x.clone()
    assert_close(ours(first, first[:]), function(second, second[:]))
    assert fused(findings) == ["layer_norm"]


def test_a_tensor_that_eager_does_not_keep_may_be_changed_before_backward():
    def function(x, offset):
        h = x.flip(0)
        y = F.group_norm(h + offset, 2)
        return y * h.mul_(2)

    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 4, 8), (2, 4, 1))]
    ways = compiled(function), function
    assert_close(*(torch.autograd.grad(way(*inputs).sum(), inputs) for way in ways))


def test_a_change_without_gradients_keeps_a_tensors_history(findings):
    def function(x):
        h = x.flip(0)
        with torch.no_grad():
            return h.add_(F.layer_norm(x, [8]))

    x = torch.randn(3, 8, requires_grad=True)
    compiled(function)(x).sum().backward()
    assert torch.equal(x.grad, torch.ones(3, 8)) and fused(findings) == ["layer_norm"]


def test_arguments_may_be_keywords_and_may_change(launches):
    def function(x, dim):
        return F.normalize(x, dim=dim) * 2, x / torch.sqrt(input=(x * x).mean(dim, True))

    ours, x = compiled(function), torch.randn(8, 8)
    for dim in 1, 0, -1:
        assert_close(ours(x, dim), function(x, dim))
    assert len(launches) == 6


def test_a_checkpointed_batch_norm_trains(launches):
    def train(function, model):
        function(model, x).square().mean().backward()
        return model.state_dict(), [parameter.grad for parameter in model.parameters()]

    def function(model, x):
        return checkpoint(model, x, use_reentrant=False)

    model, x = Block(), torch.randn(2, 8, 5, 6)
    twin = copy.deepcopy(model)
    assert_close(train(compiled(function), twin), train(function, model))
    assert len(launches) == 3 * 2


@pytest.mark.parametrize("before", [False, True])
def test_recompute_leaves_the_grad_mode_as_eager_does(before):
    def function(x):
        torch.set_grad_enabled(not before)
        return F.layer_norm(x, [8])

    with torch.set_grad_enabled(before):
        compiled(function, recompute=True)(torch.randn(3, 8))
        assert torch.is_grad_enabled() is not before


def test_an_input_of_which_eager_mode_keeps_a_copy_may_be_changed_later():
    def function(x):
        h = x * x
        y = F.instance_norm(h)
        return y + h.mul_(2)

    x = torch.randn(2, 6, 4, dtype=torch.float64).mT.requires_grad_()
    dy = torch.randn_like(x)
    assert_close(*(torch.autograd.grad(f(x), x, dy) for f in (compiled(function), function)))


@pytest.mark.parametrize("limit", [lambda h: h.clamp(-2, 2), lambda h: F.hardtanh(h, -2, 2)])
def test_gradients_at_a_limit_are_those_of_the_installed_pytorch(limit, launches):
    def function(x):
        return limit(x * 2) * 3

    x = torch.tensor([-2, -1, 0, 1, 2, torch.nan], dtype=torch.float64).repeat(2**12)
    x, dy = x.requires_grad_(), torch.ones_like(x)
    found, true = (f(x) for f in (compiled(function), function))
    assert_close(found, true, equal_nan=True)
    assert_close(*(torch.autograd.grad(y, x, dy) for y in (found, true)))
    assert len(launches) == 2


def test_a_slice_of_a_calls_result_is_a_view_of_it(launches):
    def function(x):
        h = F.layer_norm(x, [8])
        y = F.layer_norm(h, [8])
        h[..., 1].neg_()
        return y.sin()

    x = torch.randn(3, 8)
    assert_close(compiled(function)(x), function(x))
    assert len(launches) >= 2


def test_a_checkpointed_instance_norm_updates_its_statistics_as_often_as_eager():
    x = torch.randn(2, 4, 9, requires_grad=True)

    def running_mean(wrap):
        norm = torch.nn.InstanceNorm1d(4, track_running_stats=True)
        wrap(lambda x: checkpoint(norm, x, use_reentrant=False))(x).square().sum().backward()
        return norm.running_mean

    ours = running_mean(lambda function: torch.compile(function, backend="normkit"))
    torch.testing.assert_close(ours, running_mean(lambda function: function))


def test_a_pointwise_weight_norm_in_a_channels_last_model_gives_a_planar_result():
    convolution = torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv2d(4, 16, 1))
    model, x = convolution.to(memory_format=torch.channels_last), torch.randn(2, 4, 8, 8)
    torch.testing.assert_close(compiled(model)(x), model(x), check_stride=True)


def test_a_dual_tensor_that_the_graph_makes_keeps_its_tangent(python):
    """It has a process of its own, since such a graph can spoil later dual tensors."""
    python("""
        import torch
        from torch.autograd import forward_ad

        def function(x, tangent):
            with forward_ad.dual_level():
                y = torch.nn.functional.layer_norm(forward_ad.make_dual(x, tangent), [8])
                return forward_ad.unpack_dual(y).tangent

        x, tangent = torch.randn(3, 8), torch.randn(3, 8)
        with torch.no_grad():
            true = function(x, tangent)
            torch.testing.assert_close(torch.compile(function, backend="normkit")(x, tangent), true)
    """)


@pytest.mark.parametrize(("shape", "calls"), [((4,), 0), ((1, 4, 1), 1)])
def test_a_weight_norms_gain_broadcasts_as_in_eager_mode(shape, calls, launches):
    def function(v, g):
        return torch._weight_norm(v, g, 1)

    v, g = torch.randn(4, 4, 4), torch.randn(shape)
    assert_close(compiled(function)(v, g), function(v, g))
    assert len(launches) == calls


@pytest.mark.parametrize(("dim", "calls"), [(0, 0), (1, 1), (2, 0)])
def test_a_weight_norm_that_pytorch_fuses_is_left_without_a_warning(dim, calls, launches, caplog):
    v = torch.randn(4, 5, 6)
    g = torch.norm_except_dim(v, 2, dim) + 1
    assert_close(
        compiled(lambda v, g: torch._weight_norm(v, g, dim))(v, g), torch._weight_norm(v, g, dim)
    )
    assert len(launches) == calls
    assert not [each for each in caplog.records if each.levelname == "WARNING"]


def test_an_unused_norm_of_an_infinity_spoils_no_gradient(findings):
    def function(x, z):
        h = x / z
        return F.group_norm(h, 1), h.reciprocal()

    x, z = torch.randn(2, 4, 8).requires_grad_(), torch.randn(2, 4, 8)
    with torch.no_grad():
        x[0, 0, 0] = torch.inf
    ways = compiled(function), function
    assert_close(*(torch.autograd.grad(way(x, z)[1].sum(), x) for way in ways))
    assert fused(findings)[0] == "group_norm + div"


class _Changing(nn.Module):
    """Applies a function of a number that changes from call to call."""

    def __init__(self, function):
        super().__init__()
        self.convolution, self.function = nn.Conv2d(4, 4, 1), function

    def forward(self, x, p):
        return self.function(self, self.convolution(x), p)


CHANGING = {
    "power alone": lambda m, h, p: h.abs() ** p,
    "power after a norm": lambda m, h, p: F.group_norm(h, 2).abs() ** p,
    "factor": lambda m, h, p: h * p,
    "slope": lambda m, h, p: F.leaky_relu(h, p),
    "alpha": lambda m, h, p: F.elu(F.group_norm(h, 2), p),
    "limit": lambda m, h, p: F.hardtanh(F.group_norm(h, 2), 0.0, p),
    "scaled weight": lambda m, h, p: F.conv2d(h, m.convolution.weight * p),
    "eps": lambda m, h, p: h * (h.square().sum(1, keepdim=True) + p).rsqrt(),
    "p-norm": lambda m, h, p: F.normalize(h, p) + h.norm(p, 1, keepdim=True),
}


@pytest.mark.parametrize("options", [{}, {"freeze": True}], ids=["plain", "frozen"])
@pytest.mark.parametrize("name", CHANGING)
def test_a_changing_number_takes_no_more_graphs_than_capturing_does(name, options):
    model, x = _Changing(CHANGING[name]), torch.randn(2, 4, 3, 3)

    def graphs_with(backend):
        graphs = []
        torch.compiler.reset()
        ours = torch.compile(model, backend=lambda *given: graphs.append(0) or backend(*given))
        for p in 1.5, 2.0, 3.0, 6.0, 0.5, 1.0:
            assert_close(ours(x, p), model(x, p))
        return len(graphs)

    with torch.no_grad():
        expected = graphs_with(lambda graph, inputs: graph.forward)
        assert graphs_with(lambda *given: nk.backend(*given, options=options)) == expected


def test_a_changing_zero_keeps_its_sign(launches):
    def function(x, p):
        return F.layer_norm(x, [8]) / p

    ours, x = compiled(function, dynamic=True), torch.randn(3, 8)
    for p in 0.0, -0.0, 0.0:
        assert_close(ours(x, p), function(x, p))
    assert len(launches) == 3
