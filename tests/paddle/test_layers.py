"""normkit's layers stand in for Paddle's, in checkpoints and saved programs too."""

import copy
import pickle
import runpy
from pathlib import Path

import breadth
import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import normkit.paddle as nk
from normkit._core import dispatch


def assert_close(found, true):
    np.testing.assert_allclose(np.asarray(found), np.asarray(true), rtol=1e-4, atol=1e-5)


def network(library=nk, dim=0, **options):
    model = nn.Sequential(
        library.utils.weight_norm(nn.Conv2D(3, 6, 3), dim=dim),
        library.GroupNorm(2, 6, **options),
        library.LocalResponseNorm(3, 0.5),
    )
    for parameter in model.parameters():
        parameter.set_value(paddle.rand(parameter.shape) - 0.3)
    return model


@pytest.fixture
def x():
    paddle.seed(0)
    return paddle.randn([2, 3, 6, 5])


@pytest.mark.parametrize("dim", [0, 1, 3, -1, -2, None])
@pytest.mark.parametrize("options", [{}, {"weight_attr": False}, {"bias_attr": False}], ids=str)
def test_checkpoints_interchange(dim, options, x, tmp_path, launches):
    path = str(tmp_path / "model.pdparams")
    for libraries in (nn, nk), (nk, nn):
        source, target = (network(library, dim, **options) for library in libraries)
        paddle.save(source.state_dict(), path)
        assert target.set_state_dict(paddle.load(path)) == ([], [])
        assert_close(target(x), source(x))
    assert len(launches) == 6


def test_layers_refuse_bad_arguments_when_built():
    with pytest.raises(ValueError, match=r"num_groups is 4, expected .* 6 channels"):
        nk.GroupNorm(4, 6)
    with pytest.raises(ValueError, match="size is 0"):
        nk.LocalResponseNorm(0)
    layer = nn.Linear(2, 3)
    with pytest.raises(ValueError, match="dim is 2"):
        nk.utils.weight_norm(layer, dim=2)
    with pytest.raises(ValueError, match="not found"):
        nk.utils.remove_weight_norm(layer)
    assert list(layer.state_dict()) == ["weight", "bias"]


def test_weight_norm_through_a_layers_life():
    layer, weight = nn.Linear(2, 2), np.array([[0, 0], [3, 4]], "f")
    layer.weight.set_value(weight)
    nk.utils.weight_norm(nk.utils.weight_norm(layer), "bias", None)
    assert_close(layer.weight, weight)
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        twin.set_state_dict({**twin.state_dict(), "weight_g": paddle.to_tensor([1.0, 10.0])})
        assert_close(twin.weight, 2 * weight)
    nk.utils.remove_weight_norm(nk.utils.remove_weight_norm(layer), "bias")
    assert type(layer) is nn.Linear and set(layer.state_dict()) == {"weight", "bias"}
    assert_close(layer.weight, weight)


def test_a_frozen_weight_stays_frozen():
    layer = nk.utils.weight_norm(nn.Linear(2, 2, paddle.ParamAttr(trainable=False), False))
    assert [each.stop_gradient for each in layer.parameters()] == [True, True]


def wrapped(library):
    paddle.seed(0)
    attr = paddle.ParamAttr(learning_rate=0.1, regularizer=paddle.regularizer.L2Decay(0.5))
    ones = nn.initializer.Constant(1.0)
    first = library.utils.weight_norm(nn.Conv2D(3, 4, 3, weight_attr=attr, bias_attr=ones))
    library.utils.weight_norm(first, "bias", None)
    removed = library.utils.remove_weight_norm(library.utils.weight_norm(nn.Conv2D(4, 4, 1)))
    model = nn.Sequential(
        first, removed, library.utils.spectral_norm(nn.Conv2D(4, 4, 1, weight_attr=attr))
    )
    return model, paddle.optimizer.Momentum(0.1, parameters=model.parameters())


def test_wrapped_layers_start_step_and_resume_as_paddles(x):
    def train(library, state=None):
        with paddle.utils.unique_name.guard():  # Names start as in a new process.
            model, optimizer = wrapped(library)
            if state:
                optimizer.set_state_dict(state)
            model(x).square().mean().backward()
            optimizer.step()
        return {each.name: each.numpy() for each in model.parameters()}, optimizer.state_dict()

    def assert_same(found, true):
        assert list(found) == list(true)
        for name in true:
            assert_close(found[name], true[name])

    true, state = train(nn)
    assert_same(train(nk)[0], true)
    assert_same(train(nk, state)[0], train(nn, state)[0])


def test_patch_and_unpatch(x, launches):
    class Custom(nn.GroupNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(network(nn), Custom(2, 6))
    true, parameters, shown = model(x), model.parameters(), repr(model)
    assert nk.patch(nk.patch(model)) is model
    assert_close(model(x), true)
    assert len(launches) == 3 and repr(model) == shown
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert nk.unpatch(model)(x).equal_all(true)
    assert len(launches) == 3 and type(model[0][1]) is nn.GroupNorm
    fused = nk.GroupNorm(2, 6, activation="relu")
    assert type(nk.unpatch(fused)) is nk.GroupNorm


@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize("patched", [False, True])
def test_to_static(x, full_graph, patched):
    model = nk.patch(network(nn)) if patched else network(activation="silu")
    outcomes = []
    for convert in (
        lambda m: m,
        lambda m: paddle.jit.to_static(m, full_graph=full_graph, backend=None),
    ):
        model.clear_gradients()
        y = convert(model)(x)
        (y * y).mean().backward()
        outcomes.append([y.numpy(), *(p.grad.numpy() for p in model.parameters())])
    for found, true in zip(*outcomes, strict=True):
        assert_close(found, true)


@pytest.mark.parametrize("patched", [breadth.slow(False), True])
def test_a_saved_program_runs_without_normkit(x, patched, tmp_path, python):
    model = nk.patch(network(nn)) if patched else network(activation="gelu")
    np.savez(tmp_path / "data.npz", x=x.numpy(), y=model(x).numpy())
    specification = paddle.static.InputSpec([None, 3, None, None])
    paddle.jit.save(model, str(tmp_path / "model"), input_spec=[specification])
    python(f"""
        import sys; sys.modules["normkit"] = None
        import numpy as np, paddle
        data = np.load("{tmp_path}/data.npz")
        y = paddle.jit.load("{tmp_path}/model")(paddle.to_tensor(data["x"]))
        np.testing.assert_allclose(y.numpy(), data["y"], rtol=1e-4, atol=1e-5)
    """)


def test_the_digits_example_matches_paddles_own_layers(launches, capsys):
    runpy.run_path(
        str(Path(__file__).parents[2] / "examples/paddle_digits.py"), run_name="__main__"
    )
    assert launches and "accuracy" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("LayerNorm", ([6, 5],), {}),
        ("LayerNorm", (5, 1e-3), {"bias_attr": False}),
        ("InstanceNorm2D", (3,), {}),
        ("BatchNorm2D", (3, 0.7, 1e-3), {}),
        ("BatchNorm2D", (5,), {"data_format": "NHWC"}),
        ("BatchNorm2D", (3,), {"use_global_stats": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("way", ["layer", "patch", "framework"])
@pytest.mark.filterwarnings("ignore")
def test_layers_train_and_evaluate_as_paddles(
    name, arguments, options, way, x, launches, monkeypatch
):
    native = getattr(nn, name)(*arguments, **options)
    for parameter in native.parameters():
        parameter.set_value(paddle.rand(parameter.shape) + 0.5)
    ours = (
        nk.patch(copy.deepcopy(native))
        if way == "patch"
        else getattr(nk, name)(*arguments, **options)
    )
    assert ours.set_state_dict(native.state_dict()) == ([], [])
    monkeypatch.setattr(nk._dispatch, "BACKEND", way)
    dispatch.clear()
    for step, mode in enumerate(["train", "train", "eval"]):
        for layer in ours, native:
            getattr(layer, mode)()
        assert_close(ours(x * step + x), native(x * step + x))
    for key, value in native.state_dict().items():
        assert_close(ours.state_dict()[key], value)
    assert len(launches) == (0 if way == "framework" else 3)


@pytest.mark.parametrize("make", [lambda: nn.Linear(5, 4), lambda: nn.Conv2D(3, 4, 3)])
@pytest.mark.parametrize("patched", [False, True])
def test_spectral_norm_iterates_and_stores_as_paddles(make, patched, x, launches):
    native = nn.utils.spectral_norm(make())
    ours = nk.patch(nn.utils.spectral_norm(make())) if patched else nk.utils.spectral_norm(make())
    assert ours.set_state_dict(native.state_dict()) == ([], [])
    for layer in ours, native:
        (layer(x) * layer(x)).sum().backward()
    assert_close(ours.weight_orig.grad, native.weight_orig.grad)
    assert_close(ours.weight_u, native.weight_u)
    assert len(launches) == 4
    nk.unpatch(ours)(x)
    assert len(launches) == (4 if patched else 5)


def test_add_norm_gives_both_results_and_their_gradients(x):
    residual = paddle.randn(x.shape)
    x.stop_gradient = residual.stop_gradient = False

    def gradients(y, total):
        return paddle.grad((y**3).sum() + (total**2).sum(), [x, residual])

    found = gradients(*nk.functional.add_layer_norm(x, residual, 5))
    assert_close(found, gradients(nk.functional.layer_norm(x + residual, 5), x + residual))


def test_a_batch_of_one_value_leaves_the_running_statistics():
    layer = nk.BatchNorm1D(3)
    assert_close(layer(paddle.rand([1, 3]))[0], layer.bias)
    assert_close([layer._mean, layer._variance], [[0] * 3, [1] * 3])


@pytest.mark.parametrize(
    "make", [lambda: nn.GroupNorm(2, 4), lambda: nn.LayerNorm(6), lambda: nn.BatchNorm2D(4)]
)
def test_a_patched_layer_runs_under_paddles_recompute(make, launches):
    layer, x = make(), paddle.randn([2, 4, 6, 6])
    x.stop_gradient = False
    (true,) = paddle.grad(layer(x).sin().sum(), x)
    nk.patch(nn.Sequential(layer))
    recompute(layer, x * 1).sin().sum().backward()
    np.testing.assert_allclose(x.grad, true, atol=1e-5)
    assert len(launches) == 3
