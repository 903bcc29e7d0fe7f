"""A tool that rebuilds or folds a norm keeps its `activation` and `channel_axis`, or raises."""

import copy
import inspect
import pickle

import breadth
import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.quantization.imperative import fuse_utils

import normkit.paddle as nk

DROPS_RELU = "would drop its activation='relu'"
WITH_OPTION = {
    "batch": lambda: nk.BatchNorm2D(4, epsilon=0.5, activation="relu"),
    "instance": lambda: nk.InstanceNorm2D(4, epsilon=0.5, activation="relu"),
    "group": lambda: nk.GroupNorm(2, 4, epsilon=0.5, activation="relu"),
    "layer": lambda: nk.LayerNorm(4, epsilon=0.5, channel_axis=1),
}


@pytest.mark.parametrize("sync", [nn.SyncBatchNorm, paddle.sparse.nn.SyncBatchNorm])
@pytest.mark.parametrize("cls", [nk.BatchNorm1D, nk.BatchNorm2D, nk.BatchNorm3D])
def test_sync_batch_norm_takes_the_plain_norm_and_refuses_an_activation(sync, cls):
    assert isinstance(sync.convert_sync_batchnorm(cls(4)), nn.SyncBatchNorm)
    with pytest.raises(RuntimeError, match=DROPS_RELU):
        sync.convert_sync_batchnorm(nn.Sequential(cls(4, activation="relu")))


def test_folding_refuses_an_activation():
    model = nn.Sequential(nn.Conv2D(4, 4, 1), WITH_OPTION["batch"]())
    model.eval()
    with pytest.raises(RuntimeError, match=DROPS_RELU):
        fuse_utils._fuse_conv_bn_eval(*model)
    with pytest.raises(TypeError):  # Its table of classes has no such pair.
        fuse_utils.fuse_layers(model, [["0", "1"]])


@pytest.mark.parametrize("name", breadth.slow_after(1, WITH_OPTION))
def test_epsilon_is_out_of_reach_of_nothing_else(name):
    paddle.seed(0)
    norm, x = WITH_OPTION[name](), paddle.randn([2, 4, 3, 3])
    norm.eval()
    true = norm(x).numpy()
    assert "epsilon=0.5" in repr(norm) and "forward" in dict(inspect.getmembers(norm))
    with pytest.raises(RuntimeError, match="would drop its"):
        getattr(norm, "_epsilon", 1e-5)
    graphs = [paddle.jit.to_static(copy.deepcopy(norm), full_graph=full) for full in (False, True)]
    for twin in pickle.loads(pickle.dumps(norm)), *graphs:
        np.testing.assert_allclose(twin(x).numpy(), true, rtol=1e-5, atol=1e-6)


def test_to_static_keeps_the_keywords_of_layer_norm():
    paddle.seed(0)

    def normalize(x):
        return nk.functional.layer_norm(x, 4, channel_axis=1, activation="relu")

    x = paddle.randn([2, 4, 3, 4])
    found = paddle.jit.to_static(normalize, full_graph=True)(x)
    np.testing.assert_allclose(found.numpy(), normalize(x).numpy(), rtol=1e-5, atol=1e-6)
