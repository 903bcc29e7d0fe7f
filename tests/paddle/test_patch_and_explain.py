"""`patch` and `explain` on whole Paddle models."""

import copy
import logging
import pickle

import breadth
import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.vision import models

import normkit.paddle as nk

pytestmark = pytest.mark.filterwarnings("ignore:When training")
NAMES = [name for name in models.__all__ if name.islower()]


def assert_close(found, true):
    np.testing.assert_allclose(found, true, rtol=1e-4, atol=1e-4 * float(abs(true).max()))


@pytest.fixture
def x():
    paddle.seed(0)
    return paddle.randn([2, 4, 6, 5])


@pytest.mark.parametrize("name", breadth.slow_except(["mobilenet_v3_small", "resnet18"], NAMES))
def test_vision_models_give_paddles_results_with_every_norm_converted(name, launches):
    paddle.seed(0)
    model = getattr(models, name)(**{"batch_norm": True} if "vgg" in name else {}).eval()
    side = 224 if name in ("alexnet", "googlenet") else 96
    x = paddle.randn([1, 3, side, side])
    count = sum("Norm" in type(m).__name__ and not m.sublayers() for m in model.sublayers())
    with paddle.no_grad():
        true, found = (paddle.utils.flatten(f(model)(x))[0] for f in (nk.unpatch, nk.patch))
    assert_close(found, true)
    assert len(launches) == count


def activations(launches):
    results = [dict(program.run.constants["results"])["y"] for program in launches]
    return [[y.primitive] if y.arguments else [] for y in results]


@pytest.mark.parametrize(
    ("layer", "fused"),
    [
        *[(nn.ReLU(), "relu"), (nn.ReLU6(), "relu6"), (nn.Swish(), "silu"), (nn.Silu(), "silu")],
        *[(nn.GELU(), "gelu"), (nn.GELU(True), "gelu_tanh"), (nn.Hardswish(), "hardswish")],
        *[(nn.Mish(), "mish"), (nn.LeakyReLU(0.2), "_leaky_relu_from_right"), (nn.Tanh(), None)],
        (nn.ELU(0.5), "elu"),
    ],
    ids=str,
)
def test_a_sequence_fuses_its_activation_unless_it_is_watched(layer, fused, x, launches):
    model = nn.Sequential(nn.BatchNorm2D(4), layer, nn.Conv2D(4, 2, 1))
    true = model(x)
    assert_close(pickle.loads(pickle.dumps(nk.patch(model)))(x), true)
    hook = layer.register_forward_pre_hook(lambda *_: None)
    assert_close(model(x), true)
    hook.remove()
    assert activations(launches) == [[fused] if fused else [], []]
    assert type(nk.unpatch(model)) is nn.Sequential


@pytest.mark.parametrize("act", [None, "relu", "swish", "elu", "sigmoid"])
@pytest.mark.parametrize(
    "options", [{}, {"use_global_stats": True}, {"trainable_statistics": True}], ids=str
)
def test_the_older_batch_norm(act, options, x, launches):
    native, ours = (library.BatchNorm(4, act, momentum=0.6, **options) for library in (nn, nk))
    for mode in "train", "eval":
        assert_close(getattr(ours, mode)()(x), getattr(native, mode)()(x))
        assert_close(ours._variance, native._variance)
    assert (
        activations(launches)
        == [{"relu": ["relu"], "swish": ["silu"], "elu": ["elu"]}.get(act, [])] * 2
    )


def test_the_spectral_norm_layer(x, launches):
    native = nn.SpectralNorm(x.shape, 1, 3)
    ours = nk.patch(copy.deepcopy(native))
    for _ in range(2):
        assert_close(ours(x), native(x))
    assert_close(ours.weight_u, native.weight_u)
    assert len(launches) == 2


def network():
    convolution = nn.utils.weight_norm(nn.Conv2D(4, 4, 1))
    return nn.Sequential(convolution, nn.BatchNorm2D(4), nn.ReLU(), nn.BatchNorm(4))


def test_flops_are_those_of_the_unpatched_model(monkeypatch):
    # Paddle converts an array of one element to a number, which NumPy 2.4 refuses.
    monkeypatch.setattr(paddle.Tensor, "__int__", lambda tensor: int(tensor.item()))
    counts = [paddle.flops(f(network()), [1, 4, 6, 5]) for f in (nk.unpatch, nk.patch)]
    assert counts[0] == counts[1] > 2 * 2 * 120


@pytest.mark.parametrize("utils", [nn.utils, nk.utils])
def test_weight_norm_can_be_removed_from_a_patched_layer(utils, x):
    model = nk.patch(network()).eval()
    true = model(x)
    utils.remove_weight_norm(model[0])
    assert type(model[0]) is nn.Conv2D and set(model[0].state_dict()) == {"weight", "bias"}
    assert_close(nk.unpatch(model)(x), true)


@pytest.mark.parametrize(("norm_seconds", "verdict"), [(0.13, "noise"), (0.5, "1.72× faster")])
def test_explain_calls_a_gain_noise_if_the_norms_cannot_give_it(
    norm_seconds, verdict, x, monkeypatch
):
    seconds = {"eager": 1.0, "patch": 1 / 1.72, "before": norm_seconds, "after": 0.01}
    monkeypatch.setattr(
        "normkit._explain.timing.interleaved",
        lambda clock, calls, *_: {way: [seconds[way]] * 6 for way in calls},
    )
    printed = nk.explain(nn.GroupNorm(2, 4), x)
    assert verdict in printed and ("faster" in printed) == ("faster" in verdict)


def test_patch_logs_and_explain_shows_what_is_left_and_changes_nothing(x, caplog, capsys):
    class OwnNorm(nn.Layer):
        def forward(self, x):
            return x / x.norm()

    model = network().append(nn.Dropout()).append(OwnNorm())
    state = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    paddle.seed(1)
    printed, drawn = nk.explain(model, x), paddle.rand([])
    wanted = "forward and backward", "batch_norm + relu", "CPU kernel", "leaves 1 × OwnNorm"
    assert all(text in printed for text in wanted) and printed in capsys.readouterr().out
    np.testing.assert_equal({name: t.numpy() for name, t in model.state_dict().items()}, state)
    paddle.seed(1)
    assert drawn == paddle.rand([]) and type(model[1]) is nn.BatchNorm2D
    assert all(parameter.grad is None for parameter in model.parameters())
    with caplog.at_level(logging.INFO, "normkit"):
        nk.patch(model)
    assert "converted 3 norms and left 1 (OwnNorm)" in caplog.text
