"""What users stored with an earlier release opens, whole, and gives the results that it gave."""

import pickle
import pickletools
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import normkit.numpy
import normkit.torch as nk

RELEASES = [path for path in (Path(__file__).parent / "stored").glob("*/") if path.name[0] != "_"]
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def load(release, name):
    return torch.load(release / f"torch_{name}.pt", weights_only=False)


@pytest.mark.parametrize(("name", "kernels"), [("patched", 10), ("own", 7), ("block", 2)])
def test_pickled_pytorch_models(release, name, kernels, launches):
    model, inputs, y = load(release, name)
    torch.testing.assert_close(model(*inputs), y)
    assert len(launches) == kernels


def test_pytorch_checkpoint(release):
    state, inputs, y = load(release, "weights")
    model = nn.Sequential(
        nk.parametrizations.weight_norm(nn.Conv2d(4, 4, 1)),
        nk.parametrizations.spectral_norm(nn.Conv2d(4, 4, 1)),
    )
    model.load_state_dict(state)
    torch.testing.assert_close(model.eval()(*inputs), y)


def test_pickled_statistics(release):
    statistics, x, y = load(release, "statistics")
    torch.testing.assert_close(nk.functional.group_norm(x, 2, statistics=statistics), y)
    statistics, x, y = pickle.loads((release / "numpy_statistics.pickle").read_bytes())
    np.testing.assert_allclose(normkit.numpy.group_norm(x, 2, statistics=statistics), y)


def test_paddle_model_and_checkpoint(release, launches):
    import paddle

    model, x, y = pickle.loads((release / "paddle_model.pickle").read_bytes())
    np.testing.assert_allclose(model(paddle.to_tensor(x)).numpy(), y, rtol=1e-4, atol=1e-5)
    assert len(launches) == 10
    for parameter in model.parameters():
        parameter.set_value(paddle.ones_like(parameter))
    assert model.set_state_dict(paddle.load(str(release / "paddle_model.pdparams"))) == ([], [])
    np.testing.assert_allclose(model(paddle.to_tensor(x)).numpy(), y, rtol=1e-4, atol=1e-5)


def test_the_files_hold_every_private_name_that_pickles_can(release):
    streams = [path.read_bytes() for path in release.glob("*.pickle")]
    for archive in map(zipfile.ZipFile, release.glob("*.pt")):
        streams += [archive.read(name) for name in archive.namelist() if name.endswith(".pkl")]
    words = {w for s in streams for _, word, _ in pickletools.genops(s) for w in str(word).split()}
    assert words >= {
        *("restore", "forward", "WeightHook", "SpectralHook", "_normkit_recipes"),
        *("_restore", "_PatchedSpectralHook", "GroupStatistics", "normkit._ops.tiles"),
    }
