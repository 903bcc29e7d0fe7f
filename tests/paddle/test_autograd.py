"""A call behaves like one of Paddle's own operators, in autograd and under mixed precision."""

import contextlib
import gc
import sys
import weakref

import breadth
import cases
import numpy as np
import paddle
import paddle.nn.functional as native
import pytest
from cases import assert_accurate
from paddle.base import core
from paddle_cases import function_of, to_array, to_tensor

import normkit.paddle as nk
import normkit.paddle.functional as F
from normkit import _reference
from normkit._core import dispatch
from normkit.paddle._operators.dtypes import DTYPES

one_per_kernel = pytest.mark.parametrize("case", cases.ONE_PER_KERNEL, ids=str)


def prepared(case):
    arrays, dy = case.arrays()
    tensors = [to_tensor(array, trainable=True) for array in arrays]
    return function_of(case)(*tensors), tensors, to_tensor(dy), case.expected(arrays, dy)[1:]


@one_per_kernel
def test_a_retained_graph_runs_again_and_then_is_gone(case, launches):
    y, tensors, dy, true = prepared(case)
    y.backward(dy, retain_graph=True)
    for tensor, gradient in zip(tensors, true, strict=True):  # each alone
        assert_accurate([to_array(paddle.grad(y, tensor, dy, retain_graph=True)[0])], [gradient])
    y.backward(dy)
    assert_accurate([to_array(t.grad) / 2 for t in tensors], true)
    assert all(t.grad.is_leaf for t in tensors) and len(launches) == 3 + len(tensors)
    with pytest.raises(Exception, match="retain_graph=True"):
        y.backward(dy)


@one_per_kernel
def test_a_hook_changes_the_gradient(case):
    y, tensors, dy, true = prepared(case)
    y.register_hook(lambda g: 2 * g)
    y.backward(dy)
    assert_accurate([to_array(t.grad) / 2 for t in tensors], true)


@pytest.mark.parametrize("runs_backward", [False, True])
def test_what_is_kept_is_freed_with_the_pass_or_with_the_result(runs_backward):
    x = paddle.randn([2, 4, 5])
    x.stop_gradient = False
    hidden = x * 2
    y, watcher = F.group_norm(hidden, 2, shortcut=hidden, activation="relu"), weakref.ref(hidden)
    del hidden
    assert watcher() is not None
    y.sum().backward() if runs_backward else (y := None)
    assert watcher() is None


@pytest.mark.parametrize("runs_backward", [False, True])
def test_calls_with_gradients_leave_no_objects_behind(runs_backward):
    x, weight = (to_tensor(np.ones(shape, "f"), trainable=True) for shape in ((2, 4, 5), 4))

    def blocks_after(calls):
        for _ in range(calls):
            y = F.group_norm(x, 2, weight=weight)
            if runs_backward:
                y.backward()
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(100)
    assert blocks_after(1000) - before < 200


def test_a_weight_that_is_cast_between_the_passes_is_read_in_its_new_dtype():
    x, dy = np.random.default_rng(0).standard_normal((2, 2, 4, 5), "f")
    layer, leaf = nk.GroupNorm(2, 4), to_tensor(x, trainable=True)
    y = layer(leaf)
    layer.to(dtype="float64")
    (dx,) = paddle.grad(y, leaf, to_tensor(dy))
    assert_accurate([to_array(dx)], _reference.group_norm(x, 2)[1](dy)[:1])


def test_a_gradient_that_nobody_asks_for_keeps_no_graph_alive():
    x, weight = (to_tensor(np.ones(shape), trainable=True) for shape in ((2, 4, 5), 4))
    hidden = x * 2
    y, watcher = F.group_norm(hidden, 2, weight=weight), weakref.ref(hidden)
    paddle.grad(y.square().sum(), x, create_graph=True)
    del hidden, y
    assert watcher() is None


@one_per_kernel
def test_saved_tensors_hooks_get_tensors(case):
    packed = []

    def pack(tensor):
        packed.append(tensor.size)
        return tensor.numpy()

    with paddle.autograd.saved_tensors_hooks(pack, paddle.to_tensor):
        y, tensors, dy, true = prepared(case)
    y.backward(dy)
    assert tensors[0].size in packed
    for tensor, gradient in zip(tensors, true, strict=True):
        np.testing.assert_allclose(tensor.grad, gradient, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("count", [60, breadth.slow(400)])
def test_drawn_sequences_give_what_paddles_operators_give(count, python):
    assert python(f"import paddle_sequences as s; print(s.compare({count}))").endswith(str(count))


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_second_derivatives_at_the_highest_rank(data_format):
    x = to_tensor(np.random.default_rng(0).standard_normal((2,) * 9), trainable=True)

    def second(shape):
        y = F.group_norm(x.reshape(shape), 2, data_format=data_format).reshape(x.shape)
        return paddle.grad(paddle.grad(y, x, x.sin(), create_graph=True)[0].square(), x)[0]

    flat = [2, 2, 128] if data_format == "NCHW" else [2, 128, 2]
    np.testing.assert_allclose(second(x.shape), second(flat), atol=1e-10)


@contextlib.contextmanager
def mixed_precision(level):
    """`auto_cast` turns itself off on a CPU, though the casts work there."""
    with paddle.amp.auto_cast(level=level, dtype="bfloat16"):
        state, tracer = core._get_amp_attrs(), paddle.base.framework._dygraph_tracer()
        lists = paddle.amp.white_list(), paddle.amp.black_list()
        tracer._set_amp_op_list(*(each["bfloat16"][level] for each in lists))
        state._amp_level, state._amp_dtype = getattr(core.AmpLevel, level), "bfloat16"
        yield


CALLS = {
    "group": lambda M, x, p: M.group_norm(x, 2, weight=p, bias=p),
    "layer": lambda M, x, p: M.layer_norm(x, [4], p, p),
    "instance": lambda M, x, p: M.instance_norm(x, weight=p, bias=p),
    "batch": lambda M, x, p: M.batch_norm(x, paddle.zeros([4]), paddle.ones([4]), p, p, True),
    "window": lambda M, x, p: M.local_response_norm(x, 3),
    "normalize": lambda M, x, p: M.normalize(x),
    "renorm": lambda M, x, p: (F if M is F else paddle).renorm(x, 2.0, 0, 1.0),
}


@pytest.mark.filterwarnings("ignore:amp_guard")
@pytest.mark.parametrize("backend", [None, "framework"])
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", CALLS)
def test_mixed_precision_gives_paddles_dtypes(name, level, backend, monkeypatch):
    monkeypatch.setattr("normkit.paddle._dispatch.BACKEND", backend)
    dispatch.clear()
    compared, wide = 0, paddle.randn([2, 4, 3, 4]).astype("bfloat16").astype("float32")
    true = CALLS[name](native, wide, paddle.ones([4]))
    for dtype in "float32", "bfloat16":
        for small in "float32", "bfloat16":  # The second is what `amp.decorate` leaves.
            x, parameter = wide.astype(dtype).detach(), paddle.ones([4], small)
            x.stop_gradient = parameter.stop_gradient = False
            with mixed_precision(level):
                found = CALLS[name](F, x, parameter)
                with contextlib.suppress(RuntimeError, ValueError):  # It lacks some CPU kernels.
                    assert found.dtype == CALLS[name](native, x, parameter).dtype
                    compared += 1
            np.testing.assert_allclose(found.astype("float32"), true, atol=0.04)
            assert paddle.grad(found, x)[0].dtype == DTYPES[dtype]
    assert compared


@pytest.mark.parametrize("count", [2, breadth.slow(len(cases.ONE_PER_KERNEL))])
def test_the_gpu_kernels_run_from_paddle_under_the_interpreter(count, python):
    code = f"""
        import sys
        from importlib.machinery import PathFinder

        # As if it were not installed. Triton 3.8 would take None in sys.modules for the module.
        class WithoutTorch(PathFinder):
            @classmethod
            def find_spec(cls, name, *rest):
                return None if name == "torch" else super().find_spec(name, *rest)

        sys.meta_path[sys.meta_path.index(PathFinder)] = WithoutTorch
        import cases, paddle_cases
        from normkit._gpu.program import Program
        from unittest import mock
        spying = dict(autospec=True, side_effect=Program.__call__)
        with mock.patch.object(Program, "__call__", **spying) as run:
            for case in cases.ONE_PER_KERNEL[:{count}]:
                arrays, dy = case.arrays()
                found = paddle_cases.results(paddle_cases.function_of(case), arrays, dy)
                cases.assert_accurate(found, case.expected(arrays, dy))
        print(run.call_count == 2 * {count} and "torch" not in sys.modules)
    """
    assert python(code, NORMKIT_BACKEND="triton", TRITON_INTERPRET=1).endswith("True")
