"""Norms of an input that comes in tiles, or whose samples are padded to one length."""

import tracemalloc

import cases
import numpy as np
import pytest
import torch
from cases import assert_accurate
from torch.testing import assert_close

import normkit.numpy as nk
import normkit.torch
import normkit.torch.functional as F
from normkit import _reference
from normkit._core import dispatch
from normkit.torch._kernels import routes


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
    dispatch.clear()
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
