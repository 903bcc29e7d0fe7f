"""Programs from `to_static` run the kernels, forward and backward."""

import copy

import breadth
import cases
import numpy as np
import paddle
import pytest
from cases import assert_accurate
from paddle import nn
from paddle_cases import function_of, results, to_tensor

import normkit.paddle as nk
import normkit.paddle.functional as F
from normkit import _reference

pytestmark = pytest.mark.filterwarnings("ignore")
QUICK = [case for case in cases.SMALL if case.dtypes == cases.EVERY or case.extras]


def compiled(function, **options):
    return paddle.jit.to_static(function, full_graph=True, **options)


def assert_close(found, true):
    for each, expected in zip(found, true, strict=True):
        np.testing.assert_allclose(each, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "case",
    [
        case if case in QUICK else pytest.param(case, marks=pytest.mark.slow)
        for case in cases.SMALL
        if not case.channels_last
    ],
    ids=str,
)
def test_results_and_gradients_are_the_kernels(case, launches):
    arrays, dy = case.arrays()
    function = function_of(case)
    graph = compiled(paddle.jit.not_to_static(lambda tensors: function(*tensors)))
    found = results(lambda *tensors: graph(tensors), arrays, dy)
    assert_accurate(found, case.expected(arrays, dy))
    assert len(launches) == case.launches


def test_group_norm_stays_accurate_at_a_large_mean_for_any_size():
    norm = nk.patch(nn.GroupNorm(2, 6))
    spec = paddle.static.InputSpec([None, 6, None], stop_gradient=False)
    compiled(norm, input_spec=[spec])
    for shape in (2, 6, 50), (3, 6, 7):
        x, dy = np.random.default_rng(0).standard_normal((2, *shape), "f")
        true, pullback = _reference.group_norm(x + 1000, 2)
        assert_accurate(results(norm, [x + 1000], dy), [true, pullback(dy)[0]])
    assert norm.forward.get_traced_count() == 1


class Block(nn.Layer):
    """Paddle would add into `hidden` and `y` in place, if it missed that backward reads them."""

    def __init__(self):
        super().__init__()
        self.first = nn.utils.spectral_norm(nn.Conv2D(4, 4, 1))
        self.second = nn.utils.weight_norm(nn.Conv2D(4, 4, 1))
        self.group, self.batch = nk.GroupNorm(2, 4), nk.BatchNorm2D(4)

    def forward(self, x):
        hidden = self.first(x) * 2
        hidden = hidden + self.second(nn.functional.silu(self.group(hidden)))
        y = self.batch(hidden, shortcut=hidden * 3)
        y, total = F.add_layer_norm(self.batch(y + 1), x * 2, 5)
        return y * 2 + total.sin(), self.batch._mean * 1


class Branches(Block):
    def forward(self, x):
        hidden = self.first(x)
        if x.mean() > 0:
            hidden = nn.functional.relu(self.group(hidden))
        else:
            hidden = self.batch(self.second(hidden))
        return hidden, x


class Loop(Block):
    def forward(self, x):
        hidden = self.first(x)
        for _ in range(paddle.full([], 2, "int64")):
            hidden = self.group(hidden).sin()
        return hidden, x


def train(model):
    """Two steps, and then an evaluation."""
    seen = []
    for sign in 1, -1:
        x = to_tensor(np.random.default_rng(0).standard_normal((2, 4, 3, 5), "f") + sign, True)
        y, other = model(x)
        (y * x.detach().cos()).sum().backward()
        seen += y.numpy(), other.numpy(), x.grad.numpy()
    seen += (np.zeros(p.shape) if p.grad is None else p.grad.numpy() for p in model.parameters())
    return [*seen, model.eval()(x)[0].numpy(), *(t.numpy() for t in model.state_dict().values())]


@pytest.mark.parametrize("make", [Block, Branches, Loop])
def test_a_model_trains_as_in_dynamic_mode(make, launches):
    def model():
        paddle.seed(0)
        return nk.patch(make())

    true = train(model())
    count = len(launches)
    assert_close(train(compiled(model())), true)
    assert len(launches) == 2 * count


@pytest.mark.parametrize(
    "activation",
    [
        *[nn.ReLU(), nn.ReLU6(), nn.Swish(), nn.Silu()],
        *[nn.GELU(), nn.GELU(True), nn.Hardswish(), nn.LeakyReLU(0.2), nn.ELU(0.5)],
    ],
    ids=str,
)
def test_the_next_activation_is_fused_unless_the_norm_is_read_too(activation):
    norm, x = nk.GroupNorm(2, 4), paddle.randn([2, 4, 5]) * 3

    def both(x):
        y = norm(x)
        return activation(y), y

    def only_activated(x):
        return activation(norm(x)), x

    for function, others in (only_activated, 0), (both, 1):
        graph = compiled(function)
        assert_close(graph(x), function(x))
        program = graph.program_cache.last()[1][1].program.forward_program
        names = {node.name() for node in program.global_block().ops} - {"pd_op.data"}
        assert sum(name.startswith("pd_op.") for name in names) == others


def test_a_gradient_that_is_taken_in_the_graph_can_be_differentiated():
    def penalty(x):
        (dx,) = paddle.grad(F.rms_norm(x, 5).sum(), x, create_graph=True)
        return dx * dx

    x, dy = np.random.default_rng(0).standard_normal((2, 3, 5))
    assert_close(results(compiled(penalty), [x], dy), results(penalty, [x], dy))


def test_what_the_graph_left_open_is_checked_when_it_runs(capsys):
    specs = [paddle.static.InputSpec([None, 4, None]), paddle.static.InputSpec([None], "int64")]

    def function(x, lengths):
        return F.group_norm(x, 2, lengths=lengths)

    graph = compiled(function, input_spec=specs)
    x = paddle.randn([2, 4, 5])
    for lengths in [5, 6], [5, 5, 5]:
        with pytest.raises(Exception, match="run_impl"):
            graph(x, paddle.to_tensor(lengths))
        assert "ValueError: group_norm: lengths" in capsys.readouterr().err  # Paddle prints it.
    assert_close([graph(x, paddle.to_tensor([5, 2]))], [F.group_norm(x, 2, lengths=[5, 2])])


def test_an_empty_batch():
    spec = paddle.static.InputSpec([None, 4, 5], stop_gradient=False)
    norm = compiled(nk.GroupNorm(2, 4), input_spec=[spec])
    y = norm(to_tensor(np.ones((0, 4, 5), "f"), trainable=True))
    y.sum().backward()
    assert y.shape == [0, 4, 5] and not norm.weight.grad.numpy().any()


def test_a_call_in_place_breaks_the_graph():
    def function(x):
        hidden = x * 2
        F.group_norm(hidden, 2, inplace=True)
        return hidden + 1

    x = paddle.randn([2, 4, 5])
    assert_close([paddle.jit.to_static(function)(x)], [function(x)])


def test_a_patched_sequence_may_break_inside():
    class Untraceable(nn.Layer):
        def forward(self, x):
            return x * float(np.median(x.numpy()))

    model = nk.patch(nn.Sequential(nn.Sequential(nn.GroupNorm(2, 4), nn.ReLU(), Untraceable())))
    x = paddle.randn([2, 4, 5])
    assert_close([paddle.jit.to_static(copy.deepcopy(model))(x)], [model(x)])


def test_first_calls_under_the_default_tracer(python):
    """An earlier eager call of the same operator would hide a fault."""
    assert python("import paddle_first_calls as calls; print(calls.run())").endswith("done")


def test_a_frozen_layer_under_no_grad_and_the_framework_setting(launches, monkeypatch):
    x = paddle.randn([2, 4, 5])
    model = nk.patch(nn.Sequential(nn.LayerNorm(5), nn.GroupNorm(2, 4), nn.ReLU()))
    model[0].weight.stop_gradient = True
    dy = x.cos().numpy()
    true = results(model, [x.numpy()], dy)
    assert_close(results(compiled(copy.deepcopy(model)), [x.numpy()], dy), true)
    with paddle.no_grad():
        assert_close([compiled(copy.deepcopy(model))(x)], true[:1])
    assert len(launches) == 10
    monkeypatch.setattr("normkit.paddle._graph.rewriting.BACKEND", "framework")
    assert_close(results(compiled(model), [x.numpy()], dy), true)
    assert len(launches) == 10


@pytest.fixture
def onednn():
    before = paddle.get_flags("FLAGS_use_onednn")
    yield lambda: paddle.set_flags({"FLAGS_use_onednn": True})
    paddle.set_flags(before)


AFTER_A_CONVOLUTION = {
    "group": lambda h: F.group_norm(h, 2),
    "shortcut": lambda h: F.instance_norm(h.sin(), shortcut=h),
    "batch": lambda h: F.batch_norm(h, None, None, training=True),
    "layer": lambda h: F.layer_norm(h, 5),
    "residual": lambda h: F.add_rms_norm(h.sin(), h, 5)[0],
    "window": lambda h: F.local_response_norm(h, 3, 1.0),
    "renorm": lambda h: F.renorm(h, 2.0, 1, 1.0),
}


@pytest.mark.parametrize("name", breadth.slow_except(["group"], AFTER_A_CONVOLUTION))
def test_kernels_read_what_onednn_has_written(name, onednn, launches):
    """The first convolution writes the norm's input, and the second one its gradient."""
    paddle.seed(0)
    first, second = nn.Conv2D(4, 16, 3, padding=1), nn.Conv2D(16, 4, 3, padding=1)

    def model(x):
        # Paddle itself can crash in training if oneDNN writes a program's output.
        return second(AFTER_A_CONVOLUTION[name](first(x))).sin()

    x, dy = np.random.default_rng(0).standard_normal((2, 2, 4, 6, 5), "f")
    true = results(model, [x], dy)
    onednn()
    assert_close(results(compiled(model), [x], dy), true)
    assert len(launches) == 4


def test_channels_stay_last_after_onednns_convolution(onednn, launches):
    """The sizes are equal, so that axes in the wrong order would pass every check."""
    convolution = nn.Conv2D(4, 4, 1, data_format="NHWC", bias_attr=False)
    model = nn.Sequential(convolution, nk.GroupNorm(2, 4, data_format="NHWC"))
    x = paddle.randn([2, 4, 4, 4])
    with paddle.no_grad():
        true = model(x)
        onednn()
        assert_close([compiled(model)(x)], [true])
    assert len(launches) == 2


def test_onednn_may_be_turned_on_after_tracing(onednn):
    model = nn.Sequential(nn.Conv2D(4, 16, 3), nk.GroupNorm(2, 16))
    x = paddle.randn([2, 4, 6, 5])
    with paddle.no_grad():
        true = model(x)
        compiled(model).forward.get_concrete_program(x)
        onednn()
        assert_close([model(x)], [true])
    assert model.forward.get_traced_count() == 1
