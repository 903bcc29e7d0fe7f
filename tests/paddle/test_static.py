"""The functions and weight norm in Paddle's static graphs."""

import breadth
import cases
import numpy as np
import paddle
import pytest
from cases import assert_accurate
from paddle import nn, static
from paddle_cases import function_of

import normkit.paddle as nk
from normkit import _reference


@pytest.fixture(autouse=True)
def static_mode():
    paddle.enable_static()
    with (
        static.scope_guard(static.Scope()),
        static.program_guard(static.Program(), static.Program()),
    ):
        yield
    paddle.disable_static()


def start():
    executor = static.Executor(paddle.CPUPlace())
    executor.run(static.default_startup_program())
    return executor


def stored(name):
    return np.array(static.global_scope().find_var(name).get_tensor())


LAYERS = {
    "linear": ((5, 4), lambda attr: nn.Linear(4, 3, weight_attr=attr)),
    "convolution": ((5, 2, 6, 6), lambda attr: nn.Conv2D(2, 4, (3, 5), weight_attr=attr)),
}
EVERY_DIM = [("linear", d) for d in (None, 0, 1, -1)] + [
    ("convolution", d) for d in (None, 0, 1, 2, 3, -1)
]


def build(kind, dim):
    shape, make = LAYERS[kind]
    layer = make(nk.static.WeightNormParamAttr(dim, "w"))
    loss = (layer(static.data("x", [None, *shape[1:]])) - 1).square().mean()
    return layer.weight, loss, {"x": np.random.default_rng(0).standard_normal(shape, "f")}


@pytest.mark.parametrize(("kind", "dim"), EVERY_DIM)
def test_weight_and_gradients_match_the_reference(kind, dim):
    weight, loss, feed = build(kind, dim)
    parameters = {p.name: p for p in static.default_main_program().global_block().all_parameters()}
    gradients = static.gradients(loss, [weight, parameters["w_v"], parameters["w_g"]])
    executor = start()
    v, g = stored("w_v"), stored("w_g")
    kept = [size if dim is not None and a == dim % v.ndim else 1 for a, size in enumerate(v.shape)]
    assert list(g.shape) == parameters["w_g"].shape == kept
    assert_accurate(executor.run(feed=feed, fetch_list=[weight]), [v])
    g = g * np.linspace(0.5, 2, g.size, dtype="f").reshape(g.shape)
    static.global_scope().find_var("w_g").get_tensor().set(g, paddle.CPUPlace())
    w, dw, dv, dg = executor.run(feed=feed, fetch_list=[weight, *gradients])
    true, pullback = _reference.weight_norm(v, g, dim)
    assert_accurate([w, dv, dg], [true, *pullback(dw)])


@pytest.mark.parametrize(("kind", "dim"), EVERY_DIM)
def test_train_save_load_and_go_on(kind, dim, tmp_path):
    def trainer():
        with paddle.utils.unique_name.guard():
            _, loss, feed = build(kind, dim)
            paddle.optimizer.SGD(0.05).minimize(loss)
        executor = start()
        return lambda steps: [executor.run(feed=feed, fetch_list=[loss])[0] for _ in range(steps)]

    train = trainer()
    initial = [stored("w_v"), stored("w_g")]
    early = train(5)
    assert not any(
        np.array_equal(stored(n), a) for n, a in zip(("w_v", "w_g"), initial, strict=True)
    )
    static.save(static.default_main_program(), str(tmp_path / "model"))
    late = train(5)
    assert late[-1] < early[-1] < early[0]
    with (
        static.scope_guard(static.Scope()),
        static.program_guard(static.Program(), static.Program()),
    ):
        train = trainer()
        static.load(static.default_main_program(), str(tmp_path / "model"))
        np.testing.assert_allclose(train(5), late, rtol=1e-6)


class Added(nn.Layer):
    def __init__(self, attr):
        super().__init__()
        self.add_parameter("weight", self.create_parameter([4, 3], attr))

    def forward(self, x):
        return x @ self.weight


@pytest.mark.parametrize("make", [lambda attr: nn.Linear(4, 3, attr, False), Added])
def test_a_layer_lists_v_and_g_so_that_an_optimizer_trains_them(make):
    model = nn.Sequential(make(nk.static.WeightNormParamAttr(1, "w")))
    names = {key: parameter.name for key, parameter in model.state_dict().items()}
    assert names == {"0.weight_v": "w_v", "0.weight_g": "w_g"}
    loss = (model(static.data("x", [None, 4])) - 1).square().mean()
    paddle.optimizer.SGD(0.05, parameters=model.parameters()).minimize(loss)
    executor = start()
    initial = {name: stored(name) for name in names.values()}
    executor.run(feed={"x": np.ones((2, 4), "f")})
    assert not any(np.array_equal(stored(name), values) for name, values in initial.items())


@pytest.mark.parametrize("dim", [None, -1])
def test_the_high_level_model_fits_saves_and_loads(dim, tmp_path):
    network = nn.Linear(4, 3, weight_attr=nk.static.WeightNormParamAttr(dim))
    specs = [static.InputSpec([None, size], name=name) for name, size in (("x", 4), ("y", 3))]
    model = paddle.Model(network, *specs)
    model.prepare(paddle.optimizer.SGD(0.1, parameters=network.parameters()), nn.MSELoss())
    x = np.random.default_rng(0).standard_normal((8, 4), "f")
    data = list(zip(x, x[:, :3], strict=True))

    def fit():
        model.fit(data, batch_size=8, epochs=2, verbose=0)
        return [stored(each.name) for each in (network.weight_v, network.weight_g)]

    early = fit()
    model.save(str(tmp_path / "model"))
    late = fit()
    assert not any(map(np.array_equal, early, late))
    model.load(str(tmp_path / "model"))
    assert_accurate(fit(), late)


def test_attributes_reach_both_parameters_of_fc():
    attr = nk.static.WeightNormParamAttr(1, "w", nn.initializer.Constant(2.0), 0.5, trainable=False)
    y = static.nn.fc(static.data("x", [None, 4]), 3, weight_attr=attr, bias_attr=False)
    (found,) = start().run(feed={"x": np.ones((1, 4), "f")}, fetch_list=[y])
    assert found.tolist() == [[8, 8, 8]] and stored("w_g").tolist() == [[4, 4, 4]]
    parameters = static.default_main_program().global_block().all_parameters()
    assert [(p.stop_gradient, p.optimize_attr) for p in parameters] == [
        (True, {"learning_rate": 0.5})
    ] * 2


PER_SAMPLE = "scale", "shift", "residual"


def without_weight_norm(table):
    return [case for case in table if case.operator != "weight_norm"]


@pytest.mark.parametrize(
    "case",
    breadth.slow_except(without_weight_norm(cases.TYPICAL), without_weight_norm(cases.SMALL)),
    ids=str,
)
def test_functions_in_a_graph_with_an_unknown_batch(case):
    (x, *parameters), dy = case.arrays()
    feed = {
        f"a{i}": np.ascontiguousarray(a) for i, a in enumerate([x, *parameters]) if a is not None
    }
    has_batch = x.ndim > 1 and case.operator != "spectral_norm"
    data = static.data("a0", [None if has_batch else len(x), *x.shape[1:]])
    data.stop_gradient = False
    others = [
        p
        if p is None
        else static.data(
            f"a{i}", [None, *p.shape[1:]] if name in (*PER_SAMPLE, *case.extras) else p.shape
        )
        for i, (name, p) in enumerate(zip(case.names[1:], parameters, strict=True), 1)
    ]
    y = function_of(case)(data, *others)
    (dx,) = static.gradients((y * static.data("dy", data.shape)).sum(), data)
    found = start().run(feed={**feed, "dy": np.ascontiguousarray(dy)}, fetch_list=[y, dx])
    assert y.shape == data.shape or "lengths" in case.attributes  # which fix the batch
    np.testing.assert_allclose(found, case.expected([x, *parameters], dy)[:2], rtol=1e-4, atol=1e-5)


def test_group_norm_without_parameters_has_the_right_gradient():
    x, dy = np.random.default_rng(0).standard_normal((2, 3, 6, 4, 5), "f")
    data = static.data("x", x.shape)
    data.stop_gradient = False
    y = nk.functional.group_norm(data, 2)
    (dx,) = static.gradients((y * static.data("dy", x.shape)).sum(), data)
    (found,) = start().run(feed={"x": x, "dy": dy}, fetch_list=[dx])
    np.testing.assert_allclose(found, _reference.group_norm(x, 2)[1](dy)[0], rtol=1e-4, atol=1e-5)


def test_bad_input_is_refused_while_the_graph_is_built(monkeypatch):
    with pytest.raises(ValueError, match=r"num_groups is 4, expected .* 6 channels"):
        nk.functional.group_norm(static.data("x", [None, 6, 3, 3]), 4)
    with pytest.raises(ValueError, match="dim is 2, expected 0 to 1"):
        nn.Linear(4, 3, weight_attr=nk.static.WeightNormParamAttr(2))
    assert not static.default_main_program().global_block().all_parameters()
    paddle.disable_static()
    with pytest.raises(RuntimeError, match="needs a static graph"):
        nn.Linear(4, 3, weight_attr=nk.static.WeightNormParamAttr(0))
    monkeypatch.setattr(nk.static, "_native_hook", None)
    with pytest.raises(RuntimeError, match="does not have"):
        nk.static.WeightNormParamAttr()


@pytest.mark.parametrize("dim", [0, 1, None])
def test_wrapping_a_layer_in_a_graph(dim):
    layer = nk.utils.weight_norm(nn.Linear(4, 3), dim=dim)
    loss = layer(static.data("x", [None, 4])).square().mean()
    weight, feed = layer.weight, {"x": np.ones((2, 4), "f")}
    paddle.optimizer.SGD(0.05).minimize(loss)
    executor = start()
    v, g = stored(layer.weight_v.name), stored(layer.weight_g.name)
    first, initial = executor.run(feed=feed, fetch_list=[loss, weight])
    assert_accurate([initial], [v])
    assert executor.run(feed=feed, fetch_list=[loss])[0] < first
    assert not np.array_equal(stored(layer.weight_g.name), g)


RANK_9 = (2, 4, 1, 2, 1, 2, 1, 2, 4)


@pytest.mark.parametrize(
    "case",
    [
        cases.group_norm(RANK_9, 2),
        cases.instance_norm(RANK_9),
        cases.batch_norm(RANK_9),
        cases.rows("layer_norm", RANK_9),
        cases.lrn(RANK_9, 3),
        cases.renorm(RANK_9, 2, 1),
    ],
    ids=str,
)
def test_the_highest_rank(case):
    arrays, dy = case.arrays()
    feed = {f"a{i}": np.ascontiguousarray(a) for i, a in enumerate(arrays)}
    y = function_of(case)(*(static.data(name, a.shape) for name, a in feed.items()))
    (found,) = start().run(feed=feed, fetch_list=[y])
    np.testing.assert_allclose(found, case.expected(arrays, dy)[0], rtol=1e-4, atol=1e-5)
