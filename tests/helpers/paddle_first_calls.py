"""A process whose first call of each operator is under `to_static`, with its default tracer."""

import sys
import tempfile
import traceback

import numpy as np
import paddle
from paddle import nn
from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache
from paddle_saved import predict

import normkit.paddle as nk
import normkit.paddle.functional as F
from normkit._cpu import pool
from normkit._cpu.program import Program
from normkit.paddle._kernels.memory import PaddleMemory


def sequence(norm, blocks):
    layers = ((nn.Conv2D(4, 4, 1), norm(), nn.ReLU()) for _ in range(blocks))
    return nk.patch(nn.Sequential(*(layer for block in layers for layer in block)))


class Long(nn.Layer):
    """Paddle runs a graph of a few operators eagerly."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        for _ in range(8):
            x = x + x.sin() / 10
        return self.function(x)


def with_backward(x):
    y = F.layer_norm(x, 5)
    y.sum().backward()
    return y.detach() + x


# Each with whether its kernels run within a graph.
CALLS = [
    (sequence(lambda: nn.GroupNorm(2, 4), 1), False),
    (sequence(lambda: nn.BatchNorm2D(4), 6), True),
    (sequence(lambda: nk.InstanceNorm2D(4), 6), True),
    (nk.LocalResponseNorm(3), False),
    (nk.utils.weight_norm(nn.Conv2D(4, 4, 1)), False),
    (nn.Sequential(nk.utils.spectral_norm(nn.Conv2D(4, 4, 1))).eval(), False),
    (Long(nk.LayerNorm(4, channel_axis=1)), True),
    (Long(lambda x: F.rms_norm(x, x.shape[-1], activation="silu")), True),
    (Long(lambda x: F.add_layer_norm(x, x * 2, 5)[0]), True),
    (Long(lambda x: F.group_norm(x.flatten(2), 2, lengths=[15, 4])), True),
    (Long(lambda x: F.normalize(x)), True),
    (Long(lambda x: F.renorm(x, 2.0, 0, 1.0)), True),
    (with_backward, False),
]


def run():
    in_graph, launch = [], Program.launch

    def spy(*arguments):
        frames = traceback.walk_stack(sys._getframe())
        in_graph.append(any("custom_ops" in frame.f_code.co_filename for frame, _ in frames))
        return launch(*arguments)

    Program.launch = spy
    paddle.base.core.set_num_threads(3)
    for number, (function, is_in_graph) in enumerate(CALLS):
        eager = getattr(function, "forward", function)
        outcomes = []
        for way in paddle.jit.to_static(eager), eager:
            in_graph.clear()
            x = paddle.to_tensor(np.random.default_rng(0).standard_normal((2, 4, 3, 5), "f"))
            x.stop_gradient = False
            y = way(x)
            y.sin().sum().backward()
            outcomes.append((y.numpy(), x.grad.numpy()))
            assert set(in_graph) == {is_in_graph and way is not eager}, (number, in_graph)
        for found, true in zip(*outcomes, strict=True):
            np.testing.assert_allclose(found, true, rtol=1e-3, atol=1e-3, err_msg=str(number))
    files = {code.co_filename for code in OpcodeExecutorCache().cache}
    allowed = __file__, nn.Sequential.forward.__code__.co_filename, nk._patching.fusion.__file__
    assert files <= set(allowed), files
    assert pool.thread_count(PaddleMemory.openmp_libraries) in (3, None)
    serve(CALLS[1][0], x.numpy())
    return "done"


def serve(model, x):
    """The process's first predictor, after graphs with kernels have run."""
    with tempfile.TemporaryDirectory() as folder:
        paddle.jit.save(model.eval(), f"{folder}/model", [paddle.to_tensor(x)])
        (found,) = predict(f"{folder}/model", x, onednn=True)
    np.testing.assert_allclose(found, model(paddle.to_tensor(x)), rtol=1e-3, atol=1e-3)
