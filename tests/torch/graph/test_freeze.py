"""`options={"freeze": True}` gives eager's results, and notices when the weights change."""

import copy
import functools
import gc
import weakref

import breadth
import graphs
import pytest
import torch
import torch.nn.functional as F
from graphs import fused
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations
from torch.optim.sgd import sgd
from torch.testing import assert_close

import normkit.torch as nk
from normkit._cpu.snapshots import Snapshot
from normkit.torch import _private
from normkit.torch._kernels import frozen, samples, screened

# These tests are of folding and packing. The kernel's own weights have theirs.
compiled = functools.partial(graphs.compiled, convolutions="native")
X = torch.randn(2, 4, 6, 6, generator=torch.Generator().manual_seed(0))

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def renewals(monkeypatch):
    """A weak reference to one tensor of each group of constants that has been computed."""
    seen, renew = [], frozen._computed

    def record(*arguments):
        entry = renew(*arguments)
        first = entry.values[0]
        seen.append(weakref.ref(first if isinstance(first, torch.Tensor) else first.weight))
        return entry

    monkeypatch.setattr(frozen, "_computed", record)
    return seen


def trained(*layers):
    """With no weight or statistic at its default."""
    model = layers[0] if len(layers) == 1 else nn.Sequential(*layers)
    for tensor in model.state_dict().values():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return model.eval()


def block():
    return trained(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.SiLU())


class Around(nn.Module):
    """Runs a function of itself, with two blocks `a` and `b`, and a value for each channel."""

    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = block()[:2], block()[:2], function
        self.register_buffer("scale", torch.rand(4) + 0.5)

    def forward(self, x):
        return self.function(self, x)


def assert_alike(model, *inputs, fast=None, **tolerances):
    fast = compiled(model, freeze=True) if fast is None else fast
    own, given = [x.clone() for x in inputs], [x.clone() for x in inputs]
    assert_close(fast(*given), model(*own), check_stride=True, **tolerances)
    assert_close(given, own, equal_nan=True)
    return fast


class Standardized(nn.Conv2d):
    def forward(self, x):
        rows = self.weight.reshape(1, self.out_channels, -1)
        weight = F.batch_norm(rows, None, None, training=True, momentum=0.0)
        return F.conv2d(x, weight.reshape_as(self.weight), self.bias)


LAYERS = {
    "dense": (lambda: nn.Conv2d(4, 6, 3, 2, 1, bias=False), nn.BatchNorm2d, (2, 4, 7, 7)),
    "depthwise": (lambda: nn.Conv2d(6, 6, 3, groups=6), nn.BatchNorm2d, (1, 6, 5, 5)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 2, 2, groups=2), nn.BatchNorm2d, (2, 4, 3, 3)),
    "linear": (lambda: nn.Linear(4, 6), nn.BatchNorm1d, (3, 4)),
    "1-D": (lambda: nn.Conv1d(4, 6, 3, groups=2), nn.BatchNorm1d, (2, 4, 7)),
    "3-D": (
        lambda: nn.Conv3d(4, 6, 3, padding="same", dilation=2),
        nn.BatchNorm3d,
        (2, 4, 3, 4, 5),
    ),
    "uneven": (lambda: nn.Conv2d(4, 6, 2, padding="same"), nn.BatchNorm2d, (2, 4, 5, 5)),
    "one position": (lambda: nn.Conv2d(4, 6, 3), nn.BatchNorm2d, (2, 4, 3, 3)),
    "one channel": (lambda: nn.Conv2d(1, 6, 3), nn.BatchNorm2d, (2, 1, 5, 5)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dtype", [torch.float32, breadth.slow(torch.float64)])
@pytest.mark.parametrize("kind", breadth.slow_after(4, LAYERS))
def test_a_batch_norm_goes_into_the_weights(kind, dtype, findings, launches, renewals):
    layer, norm, shape = LAYERS[kind]
    model, x = trained(layer(), norm(6)).to(dtype), torch.randn(shape, dtype=dtype)
    before = copy.deepcopy(model.state_dict())
    assert_alike(model, x, fast=assert_alike(model, x))
    assert fused(findings)[0].endswith("+ batch_norm") and not launches
    assert len(renewals) == 1
    assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (nn.ReLU(inplace=True), "relu"),
        (nn.ReLU6(), "relu6"),
        breadth.slow(nn.Hardtanh(-0.5, 2), "hardtanh"),
        breadth.slow(nn.LeakyReLU(0.3), "leaky_relu"),
        breadth.slow(nn.ELU(0.3), "elu"),
        breadth.slow(nn.Hardswish(), "hardswish"),
        breadth.slow(nn.Hardsigmoid(), "hardsigmoid"),
        breadth.slow(nn.Sigmoid(), "sigmoid"),
        breadth.slow(nn.Tanh(), "tanh"),
        breadth.slow(nn.GELU(), "gelu"),
        breadth.slow(nn.GELU("tanh"), "gelu_tanh"),
    ],
)
def test_a_convolution_takes_its_activation(activation, name, findings):
    assert_alike(trained(*block()[:2], activation), 8 * X, rtol=1e-5, atol=2e-5)
    assert fused(findings) == [f"frozen conv2d + batch_norm + {name}"]


@pytest.mark.parametrize("has_shortcut", [False, True])
@pytest.mark.parametrize(
    "activation", [nn.ReLU(), nn.ReLU6(), *map(breadth.slow, [nn.Hardtanh(), nn.Hardsigmoid()])]
)
def test_an_activation_keeps_a_nan(activation, has_shortcut, findings):
    model, x = Around(lambda m, x: activation(m.a(x) + x if has_shortcut else m.a(x))), X.clone()
    x[0, 0, 0, 0] = torch.nan
    assert assert_alike(model, x, equal_nan=True)(x).isnan().sum() == 4 * 2 * 2
    assert fused(findings)[0].count("+") == 2 + has_shortcut


def _scaled(weight, factor):
    def change(m):
        m.a[0].weight.mul_(weight)
        m.a[0].bias.zero_()
        m.scale.fill_(factor)

    return change


@pytest.mark.parametrize(
    ("dtype", "change", "size"),
    [
        (torch.float16, _scaled(1e3, 1e-3), 1e-3),
        (torch.float16, _scaled(1e-3, 6e4), 1e4),
        (torch.float32, _scaled(1e20, 1e-20), 1e-20),
        (torch.float32, _scaled(1e-20, 1e30), 1e30),
        (torch.float32, lambda m: m.scale[1].zero_(), 1),
    ],
    ids=["float16 overflows", "float16 vanishes", "overflows", "vanishes", "division by zero"],
)
@pytest.mark.parametrize("layer", [nn.Conv2d, breadth.slow(nn.ConvTranspose2d)])
def test_a_weight_that_would_leave_its_range_is_not_folded(layer, dtype, change, size):
    model = Around(lambda m, x: (m.a[0](x) / m.scale.view(-1, 1, 1)).relu())
    model.a[0] = layer(4, 4, 3)
    fast, x = compiled(model.to(dtype), freeze=True), (X * size).to(dtype)
    fast(x)  # The weights fit at first, so the graph is the usual one.
    change(model)
    true = model(x)
    largest = true[true.isfinite()].max().item()
    assert largest > 0
    assert_close(fast(x), true, rtol=0, atol=4 * torch.finfo(dtype).eps * largest)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_shortcut_around_a_grouped_convolution(dtype):
    model = Around(lambda m, x: F.relu(x + m.a(x)))
    model.a = trained(nn.Conv2d(8, 8, 3, padding=1, groups=2), nn.BatchNorm2d(8))
    tolerances = {"rtol": 0.02, "atol": 0.02} if dtype == torch.bfloat16 else {}
    assert_alike(model.to(dtype), torch.randn(2, 8, 6, 6).to(dtype), **tolerances)


@pytest.fixture
def packed_inputs(monkeypatch):
    """The shape of each input that oneDNN's packed convolution gets."""
    seen, convolve = [], _private.onednn.convolve
    monkeypatch.setattr(
        _private.onednn, "convolve", lambda x, *rest: seen.append(x.shape) or convolve(x, *rest)
    )
    return seen


def test_onednn_may_be_switched_off_after_compiling(packed_inputs):
    fast = assert_alike(model := block(), X)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert_alike(model, X, fast=fast)
    assert len(packed_inputs) == 1


def test_a_dynamic_size_that_has_not_been_screened_is_not_packed(packed_inputs, findings):
    model = trained(nn.Conv2d(8, 8, 5, padding=2, groups=2), nn.BatchNorm2d(8), nn.ReLU())
    fast = compiled(model, dynamic=True, freeze=True)
    for side in 6, 3, 7:
        assert_alike(model, torch.randn(2, 8, side, side), fast=fast)
    assert len(findings) == 1 and [shape[-1] for shape in packed_inputs] == [6, 7]


def test_padding_as_large_as_the_filter_is_not_packed(packed_inputs):
    model = trained(nn.Conv2d(8, 8, 3, 2, 3, groups=2), nn.BatchNorm2d(8), nn.Conv2d(8, 4, 1))
    assert_alike(model, torch.randn(2, 8, 3, 3))
    assert packed_inputs == [(2, 8, 4, 4)]


def test_another_processor_packs_nothing(packed_inputs, findings, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "SVE256")
    assert not screened.covers_processor(torch.float32)
    assert_alike(block(), X)
    assert fused(findings) == [NORM] and not packed_inputs


def test_a_dual_input_keeps_its_tangent():
    fast = assert_alike(model := block(), X)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(X, X.sin())
        assert_close(*(forward_ad.unpack_dual(run(dual)).tangent for run in (fast, model)))


def test_our_own_batch_norm_is_folded_with_its_activation(findings):
    assert_alike(trained(nn.Conv2d(4, 4, 1), nk.BatchNorm2d(4, activation=("leaky_relu", 0.2))), X)
    assert fused(findings) == ["frozen conv2d + batch_norm + leaky_relu"]


def by_channel(m):
    return m.scale.rsqrt().reshape(1, -1, 1, 1)


def changed_between(m, x):
    shortcut = x.flip(0)
    y = m.a(x)
    shortcut.mul_(2)
    return y + shortcut


def read_again(m, x):
    shortcut = m.b(x)
    return m.a(x) + shortcut, shortcut.amax()


NORM = "frozen conv2d + batch_norm"
GRAPHS = {
    "two branches": (lambda m, x: m.a(x).add_(m.b(x)).relu_(), [NORM, f"{NORM} + add + relu"]),
    "dead shortcut": (lambda m, x: (y := m.a(x)) + m.b(y * y), [NORM, f"{NORM} + add"]),
    "its own input": (lambda m, x: (y := m.a(x)) + m.b(y), [NORM, f"{NORM} + add"]),
    "shortcut read again": (read_again, [NORM, f"{NORM} + add"]),
    "into the caller's": (lambda m, x: x.add_(m.a(x)), [NORM]),
    "changed between": (changed_between, [NORM]),
    "broadcast shortcut": (lambda m, x: x[:1] + m.a(x), [NORM]),
    "hand-written": (
        lambda m, x: (1 + m.a[0](x) * by_channel(m) - by_channel(m)) / 3,
        ["frozen conv2d + mul + add + sub + div"],
    ),
    "along the width": (lambda m, x: m.a[0](x[..., :4]) * m.scale, ["frozen conv2d"]),
    "subtracted": (lambda m, x: by_channel(m) - m.a[0](x), ["frozen conv2d"]),
    "read twice": (lambda m, x: (y := m.a[0](x), m.a[1](y)), ["frozen conv2d", "batch_norm"]),
    "shared weights": (lambda m, x: m.b[1](m.a[0](m.a(x))), [NORM, NORM]),
    "no batch": (lambda m, x: m.a[0](x[0]) * by_channel(m)[0], ["frozen conv2d + mul"]),
    "viewed": (lambda m, x: m.a(x).view(2, -1), [NORM]),
}


@pytest.mark.parametrize("name", breadth.slow_after(9, GRAPHS))
def test_what_a_convolution_takes_in(name, findings):
    function, expected = GRAPHS[name]
    model = Around(function)
    assert_alike(model, X, fast=assert_alike(model, X))
    assert fused(findings) == expected


def test_a_dead_shortcut_is_written_over(monkeypatch):
    targets, into = [], _private.onednn.convolve_into
    monkeypatch.setattr(
        _private.onednn, "convolve_into", lambda *given: targets.append(given[0]) or into(*given)
    )
    assert_alike(Around(GRAPHS["dead shortcut"][0]), X)
    assert len(targets) == 1


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize(
    "make",
    [
        lambda: parametrizations.weight_norm(nn.Conv2d(4, 4, 3)),
        lambda: parametrizations.spectral_norm(nn.Conv2d(4, 4, 3)),
        lambda: Standardized(4, 4, 3),
        breadth.slow(lambda: nn.utils.weight_norm(nn.Conv2d(4, 4, 3))),
        breadth.slow(lambda: nn.utils.spectral_norm(nn.Conv2d(4, 4, 3))),
        breadth.slow(lambda: nk.parametrizations.weight_norm(nn.Conv2d(4, 4, 3))),
        breadth.slow(lambda: nk.parametrizations.spectral_norm(nn.Conv2d(4, 4, 3))),
    ],
)
def test_a_normalized_weight_becomes_a_plain_one(make, findings, launches, renewals):
    model = nn.Sequential(make(), trained(nn.BatchNorm2d(4)))
    model(X.clone())  # In training mode, for the power iteration.
    fast = assert_alike(model.eval(), X)
    launches.clear()
    fast(X)
    assert NORM in fused(findings) and len(renewals) == 1 and not launches


def test_the_caller_cannot_change_what_is_kept(renewals):
    model = Around(lambda m, x: (by_channel(m), x * by_channel(m).add_(x.mean())))
    fast = compiled(model, freeze=True)
    fast(X)[0].zero_()
    assert_alike(model, X, fast=fast)
    assert len(renewals) == 1


def test_random_draws_and_counters_are_not_kept():
    model = Around(lambda m, x: (torch.rand_like(m.a[0].bias) * 2, m.scale.add_(1) * 2))
    fast = compiled(model, freeze=True)
    for first, second in zip(fast(X), fast(X), strict=True):
        assert (first != second).all()


def step(**keywords):
    def change(model):
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        torch.optim.Adam(model.parameters(), lr=0.1, **keywords).step()

    return change


def functional_step(model):
    weights = list(model.parameters())
    gradients = [torch.ones_like(weight) for weight in weights]
    settings = {"weight_decay": 0, "momentum": 0, "dampening": 0, "nesterov": False}
    sgd(weights, gradients, [None] * len(weights), fused=True, lr=0.1, maximize=False, **settings)


def move_statistics(model):
    model.train()(X + 3)
    model.eval()


CHANGES = {
    "load_state_dict": lambda model: model.load_state_dict(block().state_dict()),
    "assign": lambda model: model.load_state_dict(block().state_dict(), assign=True),
    "step": step(foreach=False),
    "foreach step": step(foreach=True),
    "fused step": step(fused=True),
    "to and back": lambda model: model[0].to(torch.bfloat16).float(),
    "statistics": move_statistics,
    "patched statistics": lambda model: (move_statistics(nk.patch(model)), nk.unpatch(model)),
    "in place": lambda model: model[0].weight[0].neg_(),
    "new data": lambda model: setattr(model[0].weight, "data", -model[0].weight),
    "through data": lambda model: model[0].weight.data.mul_(1.5),
    "through NumPy": lambda model: model[1].bias.detach().numpy().fill(2),
    "functional fused step": functional_step,
    "eps": lambda model: setattr(model[1], "eps", 0.5),
}


@pytest.mark.parametrize("dynamic", [False, breadth.slow(True)])
def test_changes_are_noticed(dynamic, renewals, findings):
    model = block()
    fast = assert_alike(model, X, fast=compiled(model, dynamic, freeze=True))
    for count, (name, change) in enumerate(CHANGES.items(), 2):
        before = model(X)
        change(model)
        assert not torch.allclose(before, model(X), atol=1e-4), name
        assert_alike(model, X, fast=assert_alike(model, X, fast=fast))
        assert len(renewals) == count, name
    assert set(fused(findings)) == {f"{NORM} + silu"}


def _merge_lora(model):
    weight = model[0].weight
    weight.data += (torch.randn(len(weight), 2) @ torch.randn(2, weight[0].numel())).view_as(weight)


def _copy_average(model):
    from diffusers.training_utils import EMAModel

    average = EMAModel(model.parameters())
    average.shadow_params[0].mul_(0.5)
    average.copy_to(model.parameters())


@pytest.mark.parametrize("change", [_merge_lora, breadth.slow(_copy_average)])
@pytest.mark.parametrize("is_addressable", [True, False], ids=["CPU", "as on a GPU"])
def test_an_uncounted_change_renews_only_its_own_layer(
    change, is_addressable, renewals, monkeypatch
):
    monkeypatch.setattr(samples, "_is_addressable", lambda weight: is_addressable)
    model = trained(nn.Conv2d(4, 128, 3), nn.BatchNorm2d(128), nn.Conv2d(128, 4, 1))
    assert model[0].weight.numel() > samples.WHOLE_UP_TO
    fast = assert_alike(model, X, fast=assert_alike(model, X))
    version = model[0].weight._version
    change(model)
    for _ in range(2):
        assert_alike(model, X, fast=fast, rtol=1e-4, atol=1e-4)
    assert model[0].weight._version == version and len(renewals) == 3


def test_all_weights_are_compared_in_one_native_call(monkeypatch):
    fast = assert_alike(trained(*block(), *block(), *block()), X)
    seen, matches = [], Snapshot.matches
    monkeypatch.setattr(Snapshot, "matches", lambda self: seen.append(self) or matches(self))
    fast(X)
    assert len(seen) == 1


def test_a_buffer_that_is_a_new_view_each_time_leaves_one_copy(renewals):
    model, table = Around(lambda m, x: m.a[0](x) * by_channel(m)), torch.rand(6, 4) + 0.5
    fast = compiled(model, freeze=True)
    for model.scale in table:
        assert_alike(model, X, fast=fast)
    gc.collect()
    assert [each() is not None for each in renewals] == [False] * 5 + [True]


def test_another_models_optimizer_changes_nothing(renewals):
    fast = assert_alike(teacher := block(), X)
    step(fused=True)(block())
    assert_alike(teacher, X, fast=fast)
    assert len(renewals) == 1


def test_instances_share_a_graph_and_take_their_weights_with_them(findings, renewals):
    models = [block(), block()]
    for index in 0, 1, 0, 1:
        assert_alike(models[index], X)
    assert len(findings) == 1 and len(renewals) == 2
    weight = weakref.ref(models.pop()[0].weight.untyped_storage())
    gc.collect()
    assert weight() is None and [each() is None for each in renewals] == [False, True]
    weight = weakref.ref(models.pop()[0].weight.untyped_storage())
    gc.collect()
    assert weight() is None and renewals[0]() is None


def test_weights_from_inference_mode_are_not_frozen(findings, renewals):
    with torch.inference_mode():
        fast = assert_alike(model := block(), X)
        model.load_state_dict(block().state_dict())
        assert_alike(model, X, fast=fast)
    assert not renewals and "inference mode" in findings[-1].problem


def test_the_model_still_trains(findings):
    model, twin = (copy.deepcopy(each) for each in [block()] * 2)
    fast = compiled(model, freeze=True)
    with torch.inference_mode():
        fast(X)
    for each, run in (model, fast), (twin, twin):
        with torch.enable_grad():
            each.train()
            run(X).square().mean().backward()
        torch.optim.SGD(each.eval().parameters(), 0.1, fused=True).step()
    assert_close(fast(X), twin(X))
    assert fused(findings)[:2] == [f"{NORM} + silu", "batch_norm + silu"]


def test_an_input_gets_its_gradient_through_fixed_weights():
    model = Around(lambda m, x: m.a(x) * by_channel(m)).requires_grad_(False)
    x = X.clone().requires_grad_()
    with torch.enable_grad():
        results = [run(x).square().sum() for run in (compiled(model, freeze=True), model)]
    assert_close(*(torch.autograd.grad(y, x) for y in results), rtol=1e-5, atol=1e-4)


def test_sizes_may_change_and_little_is_kept(renewals, findings):
    model = Around(lambda m, x: (m.a(x) + x).relu())
    fast = compiled(model, freeze=True)
    for batch, side in (2, 5), (3, 6), (4, 9), (2, 17), (5, 3), (7, 40):
        assert_alike(model, torch.randn(batch, 4, side, side + 1), fast=fast)
    assert len(findings) == 2 and len(renewals) == 1  # A second graph serves any size.


@pytest.mark.parametrize("way", ["weights", breadth.slow("autocast")])
@pytest.mark.parametrize("shape", [(2, 4, 6, 6), breadth.slow((2, 4, 1, 1))])
def test_bfloat16_is_as_close_to_float32_as_eager_is(way, shape, findings):
    model = Around(lambda m, x: ((y := m.a(x)) + m.b(y * y)).relu()).bfloat16().float()
    x = torch.randn(shape).bfloat16().float()
    true = model(x)
    if way == "weights":
        model, x = model.bfloat16(), x.bfloat16()
    with torch.autocast("cpu", torch.bfloat16, enabled=way == "autocast"):
        ours, eager = compiled(model, freeze=True)(x), model(x)
    assert ours.dtype == eager.dtype and all(n.startswith(NORM) for n in fused(findings))
    assert (ours - true).norm() <= 2 * (eager - true).norm()


def test_without_the_private_operators_the_public_convolution_runs(monkeypatch, findings):
    monkeypatch.setattr(_private, "_find", lambda module, path: None)
    monkeypatch.setattr(_private, "onednn", _private._OneDnn())
    assert_alike(block(), X)
    assert fused(findings) == [NORM]


def test_without_the_option_nothing_is_kept(renewals):
    fast = assert_alike(model := block(), X, fast=compiled(model))
    model[0].weight.data.neg_()
    assert_alike(model, X, fast=fast)
    assert not renewals


@pytest.mark.parametrize("options", [{"freeze": "yes"}, {"freeze": True, "then": "inductor"}])
def test_bad_options_are_named(options):
    with pytest.raises(Exception, match="backend: freeze is"):
        compiled(block(), **options)(X)


@pytest.mark.slow
def test_the_weights_that_fsdp_gathers_are_not_frozen(process_group, findings):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    class Network(nn.Sequential):
        def forward(self, x):
            return self[0](x).relu()

    model = Network(nn.Conv2d(4, 4, 3, bias=False))
    twin, x = copy.deepcopy(model), torch.randn(2, 4, 5, 5)
    fully_shard(model, mesh=init_device_mesh("cpu", (1,)), reshard_after_forward=True)
    served = compiled(model, freeze=True)
    for _ in range(8):
        for each in served, twin:
            with torch.enable_grad():
                each(x).square().mean().backward()
            torch.optim.SGD(each.parameters(), 0.1).step()
        assert_close(served(x), twin(x))
    assert any("FSDP" in str(finding.problem) for finding in findings)
