"""Saved programs hold Paddle's operators alone, and run in Paddle Inference."""

from collections import Counter

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import normkit.paddle as nk
import normkit.paddle.functional as F

pytestmark = pytest.mark.filterwarnings("ignore")
FORMATS = "NCL", "NCHW", "NCDHW", "NLC", "NHWC", "NDHWC"


class EveryOperator(nn.Layer):
    """After a convolution, whose result oneDNN keeps in a layout of its own."""

    def __init__(self, data_format):
        super().__init__()
        self.data_format = data_format
        rank = len(data_format)
        layout = {"data_format": data_format}

        def convolution():
            """Paddle's own channels-last convolutions fail under oneDNN."""
            is_last = data_format[-1] == "C"
            return nn.Linear(8, 8) if is_last else getattr(nn, f"Conv{rank - 2}D")(8, 8, 1)

        self.first = convolution()
        self.layers = nn.LayerList(
            [
                *(nk.LocalResponseNorm(size, 0.7, **layout) for size in (1, 4, 5)),
                getattr(nk, f"InstanceNorm{rank - 2}D")(8, **layout),
                nk.LayerNorm(8, channel_axis=1 if data_format[1] == "C" else -1),
                *(nk.utils.weight_norm(convolution(), dim=dim) for dim in (0, 1, None)),
                nk.utils.spectral_norm(convolution()),
            ]
        )
        if data_format[1] == "C":  # Paddle's channels-last forms of these fail as those do.
            self.layers.append(getattr(nk, f"BatchNorm{rank - 2}D")(8, **layout, activation="relu"))
            self.layers.append(nk.GroupNorm(2, 8, **layout, activation="silu"))
            self.layers.append(nk.GroupNorm(2, 8, **layout, affine=False))
        self.spectral = nk.SpectralNorm(self.first.weight.shape)
        for parameter in self.parameters():
            parameter.set_value(paddle.rand(parameter.shape) + 0.1)

    def forward(self, x):
        h = nn.functional.relu(self.first(x))
        axis = 1 if self.data_format[1] == "C" else -1
        return [
            *[nn.functional.relu(layer(h) + 1) for layer in self.layers],
            F.group_norm(h, 1, shortcut=h, activation="relu"),
            F.rms_norm(h, 8, channel_axis=axis),
            *F.add_layer_norm(h, x, 8, channel_axis=axis),
            F.layer_norm(h.flatten(1)[:, :8], 8),
            F.normalize(h, 2, axis),
            F.normalize(h, 3, axis),
            F.renorm(h, 2.0, 1, 3.0),
            F.renorm(h, float("inf"), 1, 3.0),
            self.spectral(self.first.weight) * h.mean(),
        ]


def save(model, folder, name, shape, unknown, dtype="float32"):
    x = paddle.randn(shape).astype(dtype)
    spec = InputSpec([None if axis in unknown else size for axis, size in enumerate(shape)], dtype)
    paddle.jit.save(model.eval(), str(folder / name), [spec])
    np.savez(folder / name, x.numpy(), *(y.numpy() for y in paddle.utils.flatten(model(x))))


def shape_for(data_format):
    positions = [5, 3, 4][: len(data_format) - 2]
    return [2, *positions, 8] if data_format[-1] == "C" else [2, 8, *positions]


def check(folder, python):
    return int(python(f"import paddle_saved; print(paddle_saved.check(r'{folder}'))").split()[-1])


def test_saved_programs_run_without_normkit(tmp_path, python, launches):
    paddle.seed(0)
    save(EveryOperator("NCHW"), tmp_path, "every", shape_for("NCHW"), unknown=[0, 2])
    layers = nn.Conv2D(3, 8, 3), nn.LocalResponseNorm(5), nn.ReLU(), nn.GroupNorm(2, 8), nn.ReLU()
    model = nk.patch(nn.Sequential(*layers))
    # Saving takes the program that training has traced, as it was called last.
    paddle.jit.to_static(model, full_graph=True)
    x = paddle.randn([2, 3, 16, 16])
    launches.clear()
    model(x).square().mean().backward()
    paddle.optimizer.SGD(0.1, model.parameters()).step()
    paddle.jit.save(model, str(tmp_path / "trained"))
    np.savez(tmp_path / "trained", x.numpy(), model(x).numpy())
    assert len(launches) == 6 and model.forward.get_traced_count() == 1
    assert check(tmp_path, python) == 2


@pytest.mark.slow
def test_every_rank_and_layout(tmp_path, python):
    paddle.seed(0)
    for data_format in FORMATS:
        shape = shape_for(data_format)
        save(
            EveryOperator(data_format),
            tmp_path,
            data_format,
            shape,
            unknown=[0, 1 if data_format[-1] == "C" else 2],
        )
    # These work in channels-last form only where no oneDNN operator comes before them.
    alone = [("NHWC", nk.BatchNorm2D(8, data_format="NHWC"))]
    alone += [(each, nk.GroupNorm(2, 8, data_format=each)) for each in FORMATS[3:]]
    for number, (data_format, norm) in enumerate(alone):
        save(nn.Sequential(norm), tmp_path, f"alone-{number}", shape_for(data_format), unknown=[0])
    assert check(tmp_path, python) == 10


class InAnotherDtype(nn.Layer):
    def __init__(self, operator):
        super().__init__()
        self.operator = operator
        self.offset = self.create_parameter([1])

    def forward(self, x):
        return self.operator(x).astype("float32") + self.offset


@pytest.mark.slow
def test_other_dtypes_under_onednn(tmp_path, python):
    """It writes quotients over their operands, and scales a float64 sum wrongly."""
    calls = [
        ("float16", F.normalize),
        ("float16", lambda x: F.renorm(x, 2.0, 1, 1.0)),
        ("float64", lambda x: F.local_response_norm(x, 3, 0.5)),
    ]
    paddle.seed(0)
    for number, (dtype, call) in enumerate(calls):
        save(InAnotherDtype(call), tmp_path, f"model-{number}", [3, 4, 6, 6], [0], dtype)
    assert check(tmp_path, python) == 3


def operators(model, shape, path):
    paddle.jit.save(model.eval(), path, [InputSpec(shape)])
    loaded = paddle.jit.load(path)  # It owns the nodes.
    return Counter(node.name() for node in loaded.program().global_block().ops)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.Silu()), [None, 4, 3, 5]),
        (lambda: nn.GroupNorm(2, 4), [None, 4]),
        (lambda: nn.Sequential(nn.BatchNorm2D(4), nn.ReLU()), [None, 4, 3, 5]),
        (lambda: nn.InstanceNorm2D(4), [None, 4, 3, 5]),
        (lambda: nn.LayerNorm(5), [None, 4, 5]),
    ],
)
def test_a_patched_model_is_saved_as_the_same_operators(make, shape, tmp_path):
    path = str(tmp_path / "model")
    found, true = (operators(nn.Sequential(f(make())), shape, path) for f in (nk.patch, nk.unpatch))
    assert found == true


def test_a_saved_program_spends_nothing_on_extreme_values(tmp_path):
    """The formulas that guard against those choose with `where`."""
    weights = nn.utils.weight_norm(nn.Conv1D(4, 4, 1)), nn.utils.spectral_norm(nn.Conv1D(4, 4, 1))
    model = nk.patch(nn.Sequential(*weights, nn.LocalResponseNorm(3)))
    found = operators(model, [None, 4, None], str(tmp_path / "model"))
    assert found["pd_op.conv2d"] == 2 and not found["pd_op.where"]
