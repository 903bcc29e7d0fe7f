"""Running statistics, power iteration, residual sums, lengths and tiles."""

import tracemalloc

import cases
import numpy as np
import pytest
import running_cases
import torch
from cases import assert_accurate
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import normkit.numpy as nk
import normkit.torch
import normkit.torch.functional as F
from normkit import _reference
from normkit.torch._kernels import routes

tracking = pytest.mark.parametrize("case", running_cases.CASES, ids=str)


@tracking
def test_running_statistics_in_numpy(case):
    running = running_cases.start(case)
    case.call(getattr(nk, case.operator), case.arrays()[0], momentum=0.3, **running)
    assert_accurate(running.values(), running_cases.expected(case))


@tracking
@pytest.mark.parametrize("way", ["kernel", "compiled", "framework"])
def test_running_statistics_in_pytorch(case, way, launches, monkeypatch):
    monkeypatch.setattr(routes, "BACKEND", way)
    torch.compiler.reset()
    compile = torch.compile(fullgraph=True, backend="aot_eager", disable=way != "compiled")
    running_cases.check_with_torch(case, wrap=compile)
    assert len(launches) == (way != "framework")


def test_a_refused_call_leaves_running_statistics_untouched():
    norm = normkit.torch.BatchNorm1d(3)
    for bad, message in (torch.ones(1, 3), "more than 1 value"), (torch.ones(2, 4), "weight has"):
        with pytest.raises(ValueError, match=message):
            norm(bad)
    assert_close(norm.state_dict(), nn.BatchNorm1d(3).state_dict())
    x, mean = np.ones((2, 3), "f"), np.zeros(3, "f")
    with pytest.raises(ValueError, match="running_var is read-only"):
        nk.batch_norm(x, running_mean=mean, running_var=np.broadcast_to(mean[0], 3))
    with pytest.raises(ValueError, match="running_var is None, expected an array beside"):
        nk.batch_norm(x, running_mean=mean)
    with pytest.raises(ValueError, match="running_mean is None, expected an array in evaluation"):
        nk.instance_norm(x, training=False)
    assert not mean.any()


@pytest.mark.parametrize("create_graph", [False, True])
def test_evaluation_gradients_ignore_a_later_training_step(create_graph):
    norm, x = normkit.torch.BatchNorm1d(3, eps=0), torch.randn(4, 3, requires_grad=True)
    y = norm.eval()(x)
    norm.train()(10 * x)
    assert_close(torch.autograd.grad(y.sum(), x, create_graph=create_graph)[0], torch.ones(4, 3))


@pytest.mark.parametrize("lay_out", [np.ascontiguousarray, cases.to_channels_last])
def test_each_padded_clip_gets_its_own_result_whatever_the_padding_holds(lay_out):
    (x, weight, bias), dy = cases.group_norm((3, 6, 50), 2).arrays()
    lengths = np.array([50, 17, 3], np.int32)
    for sample, length in enumerate(lengths):
        x[sample, :, length:] = dy[sample, :, length:] = np.nan
    y, pullback = nk.group_norm_vjp(lay_out(x), 2, weight, bias, activation="gelu", lengths=lengths)
    dx, dweight, _ = pullback(dy)
    assert np.isfinite(dweight).all()
    for sample, length in enumerate(lengths):
        clip = np.s_[sample : sample + 1, :, :length]
        alone, alone_pullback = _reference.group_norm(x[clip], 2, weight, bias, activation="gelu")
        assert_accurate([y[clip], dx[clip]], [alone, alone_pullback(dy[clip])[0]])
        assert not y[sample, :, length:].any() and not dx[sample, :, length:].any()


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_the_sum_and_its_gradient(name, launches):
    case = cases.rows(f"add_{name}", (3, 19))
    arrays, dy = case.arrays()
    found, true = (
        [*pair, *pullback(dy, dy[::-1])]
        for vjp in (getattr(nk, f"add_{name}_vjp"), getattr(_reference, f"add_{name}"))
        for pair, pullback in [case.call(vjp, arrays)]
    )
    assert_accurate(found, true)
    assert len(launches) == 2

    def function(x, residual, *parameters):
        return getattr(F, f"add_{name}")(x, residual, 19, *parameters)

    tensors = [torch.from_numpy(array).double().requires_grad_() for array in arrays]
    assert gradcheck(function, tensors, fast_mode=True)
    assert gradgradcheck(function, tensors, fast_mode=True)
    assert gradcheck(function, [tensors[0].detach(), *tensors[1:]], fast_mode=True)


def test_autocast_accepts_what_its_layers_give():
    x, low = torch.randn(2, 4, 8), torch.randn(2, 4).bfloat16()
    with torch.autocast("cpu"):
        assert F.add_rms_norm(x.bfloat16(), x, 8)[1].dtype == torch.float32
        assert_close(
            F.group_norm(x, 2, modulation=(low, low)),
            F.group_norm(x, 2, modulation=[low.float()] * 2),
        )


def test_power_iteration_finds_the_largest_singular_value():
    weight = np.random.default_rng(0).standard_normal((4, 6, 3))
    ours, true = ([np.ones(6), np.ones(12)] for _ in range(2))
    y = nk.spectral_norm(weight, *ours, 200, axis=1)
    assert_accurate(
        [y, *ours], [_reference.spectral_norm(weight, *true, 200, axis=1)[0], *true], "float64"
    )
    assert np.linalg.norm(np.moveaxis(y, 1, 0).reshape(6, 12), 2) == pytest.approx(1)
    with pytest.raises(ValueError, match=r"v has shape \(6,\), expected \(12,\)"):
        nk.spectral_norm(weight, ours[0], ours[0], axis=1)
    with pytest.raises(ValueError, match="v is all zeros"):
        nk.spectral_norm(weight, np.zeros(6), np.zeros(12), axis=1)


def test_a_spectrally_normalized_layer_of_zeros_stays_finite_and_learns():
    layer = nn.Linear(3, 2)
    nn.init.zeros_(layer.weight)
    normkit.torch.parametrizations.spectral_norm(layer, n_power_iterations=20)
    assert not layer.weight.any()
    layer(torch.ones(3)).sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    assert torch.linalg.matrix_norm(layer.weight, 2).item() == pytest.approx(1)


@pytest.mark.parametrize("channel_axis", [1, -1])
def test_tiles_of_a_memory_map_need_a_tiles_memory(tmp_path, channel_axis):
    shape = (2, 8, 400, 64) if channel_axis == 1 else (2, 64, 400, 8)
    image = np.memmap(tmp_path / "image", "f", "w+", shape=shape)
    image[...] = np.random.default_rng(0).normal(1e4, 1, shape) + np.arange(400)[:, None] / 100
    true = _reference.group_norm(image, 2, activation="silu", channel_axis=channel_axis)[0]
    tiles = [image[:, :, start : start + 23] for start in (*range(0, 400, 23), 400)]
    options = {"activation": "silu", "channel_axis": channel_axis}
    first = nk.group_statistics(tiles[0], 2, channel_axis=channel_axis)  # These two compile.
    nk.group_norm(tiles[0], 2, statistics=first, **options)
    tracemalloc.start()
    statistics = None
    for tile in tiles:
        statistics = nk.group_statistics(tile, 2, statistics, channel_axis=channel_axis)
    for tile in tiles:
        tile[...] = nk.group_norm(tile, 2, statistics=statistics, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_accurate([image], [true])
    assert peak < 4 * tiles[0].nbytes < image.nbytes / 4


@pytest.mark.parametrize("backend", [None, "framework"])
def test_tiles_in_pytorch_have_no_seams(backend, launches, monkeypatch):
    monkeypatch.setattr(routes, "BACKEND", backend)
    x, norm = torch.randn(2, 6, 9, 5) + torch.arange(5), normkit.torch.GroupNorm(3, 6)
    statistics = None
    for tile in x.split(2, 3):
        statistics = F.group_statistics(tile, 3, statistics)
    y = torch.cat([norm(tile, statistics=statistics) for tile in x.split(2, 3)], 3)
    assert len(launches) == (0 if backend else 6)
    assert_close(y, norm(x))
    assert_close(*(torch.autograd.grad(result, norm.weight, x) for result in (y, norm(x))))
    with pytest.raises(ValueError, match=r"statistics.mean has shape \(2, 3\), expected \(1, 3\)"):
        norm(x[:1], statistics=statistics)
    with pytest.raises(TypeError, match="previous is a tuple"):
        F.group_statistics(x, 3, tuple(statistics))
    with pytest.raises(ValueError, match="lengths is given, expected None beside statistics"):
        norm(x[..., 0], statistics=statistics, lengths=[1, 2])
