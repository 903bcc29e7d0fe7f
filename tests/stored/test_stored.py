"""What users stored with an earlier release opens, whole, and gives the results that it gave.

Each folder here is named after the release that wrote it, with `make.py`.
"""

import copy
import io
import pickle
import re
import runpy
import shutil
import textwrap
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import normkit.numpy
import normkit.torch as nk

STORED = Path(__file__).parent

# Each folder's files hold these private (module, name) pairs, which must therefore stay loadable.
_IN_BOTH_RELEASES = {
    ("normkit.torch._patching.classes", "restore"),
    ("normkit.torch._patching", "WeightHook"),
    ("normkit.torch._patching", "SpectralHook"),
    ("normkit.paddle._patch", "_PatchedSpectralHook"),
    ("normkit.paddle._spectral", "SpectralHook"),
}
_PARAMETRIZATIONS = {
    ("normkit.torch.parametrizations", "_WeightNorm"),
    ("normkit.torch.parametrizations", "_SpectralNorm"),
}
PRIVATE_NAMES = {
    "4b234ee": {
        *_IN_BOTH_RELEASES,
        ("normkit._ops.tiles", "GroupStatistics"),
        ("normkit.paddle._computed_weights", "_restore"),
    },
    "4b234ee-parametrizations": {
        *_PARAMETRIZATIONS,
        ("normkit.torch.parametrizations", "_rename_old_keys"),
        ("normkit.torch.parametrizations", "_rename_old_spectral_keys"),
    },
    "4b234ee-rewritten": {("normkit.torch._patching.classes", "restore")},
    "5e4eb0a": {
        *_IN_BOTH_RELEASES,
        *_PARAMETRIZATIONS,
        ("normkit._ops.parts", "GroupStatistics"),
        ("normkit.torch._patching", "refresh"),
        ("normkit.torch._patching.forwards", "Forward"),
        ("normkit.torch.parametrizations", "_rename"),
        ("normkit.paddle._classes", "restore"),
        ("normkit.paddle._computed_weights", "Marker"),
    },
    "2a91ffd": set(),
    "2a91ffd-rewritten": {
        ("normkit.torch._patching.classes", "restore"),
        ("normkit.torch._patching.forwards", "Forward"),
    },
}


def in_each_release(file_name):
    """Runs a test with the `path` of each release's file of this name."""
    paths = sorted(STORED.glob(f"*/{file_name}"))
    assert paths, file_name
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.parent.name)


def load(path):
    if path.suffix == ".pt":
        return torch.load(path, weights_only=False)
    return pickle.loads(path.read_bytes())


def private_names_in(data, is_torch_archive=False):
    """Loads the data, and returns normkit's private names that unpickling has looked up."""
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("normkit") and "._" in f"{module}.{name}":
                names.add((module, name))
            return super().find_class(module, name)

    if is_torch_archive:
        recording = types.SimpleNamespace(__name__="pickle", Unpickler=Recorder)
        torch.load(io.BytesIO(data), pickle_module=recording, weights_only=False)
    else:
        Recorder(io.BytesIO(data)).load()
    return names


@pytest.mark.parametrize("folder", sorted(path.name for path in STORED.glob("[!_]*/")))
def test_a_folder_holds_the_private_names_listed_for_it(folder):
    found = set()
    for path in (STORED / folder).iterdir():
        found |= private_names_in(path.read_bytes(), is_torch_archive=path.suffix == ".pt")
    assert found == PRIVATE_NAMES[folder]


def assert_pytorch_model_gives_its_result(path):
    model, inputs, y = load(path)
    torch.testing.assert_close(model(*inputs), y)


@in_each_release("torch_patched.pt")
def test_patched_pytorch_model(path, launches):
    """A layer norm over three values magnifies the last bits, which differ between releases.

    So the stored result counts as far as float32 determines it, by PyTorch's own rounding error.
    """
    model, (x,), y = load(path)
    native = nk.unpatch(copy.deepcopy(model))
    rounding = (native(x) - native.double()(x.double())).abs().max().item()
    assert rounding < 1e-4
    torch.testing.assert_close(model(x), y, rtol=0, atol=2 * rounding)
    assert len(launches) == 10


@in_each_release("torch_own.pt")
def test_model_of_normkits_pytorch_modules(path, launches):
    assert_pytorch_model_gives_its_result(path)
    assert len(launches) == 7


@in_each_release("torch_own.pt")
def test_no_tool_drops_the_activation_of_a_pickled_module(path):
    model, _, _ = load(path)
    with pytest.raises(RuntimeError, match="would drop its activation='gelu'"):
        nn.SyncBatchNorm.convert_sync_batchnorm(model)


@in_each_release("torch_block.pt")
def test_patched_diffusers_block(path, launches):
    assert_pytorch_model_gives_its_result(path)
    assert len(launches) == 2


@in_each_release("torch_rewritten.pt")
def test_modules_whose_source_was_rewritten(path, launches):
    stored = load(path)
    for block, norm, x, y in stored, pickle.loads(pickle.dumps(stored)):
        for forward in block, block._old_forward:
            launches.clear()
            torch.testing.assert_close(norm(forward(x, None)), y)
            assert len(launches) == 3
    launches.clear()
    torch.testing.assert_close(nk.unpatch(norm)(nk.unpatch(block)._old_forward(x, None)), y)
    assert not launches


@in_each_release("torch_wrapped.pt")
def test_patched_forward_that_accelerate_has_kept(path, launches):
    norm, inputs, y = load(path)
    torch.testing.assert_close(norm._old_forward(*inputs), y)
    assert len(launches) == 1


@in_each_release("torch_weights.pt")
def test_pytorch_checkpoint(path):
    state, inputs, y = load(path)
    model = nn.Sequential(
        nk.parametrizations.weight_norm(nn.Conv2d(4, 4, 1)),
        nk.parametrizations.spectral_norm(nn.Conv2d(4, 4, 1)),
    )
    model.load_state_dict(state)
    torch.testing.assert_close(model.eval()(*inputs), y)


@in_each_release("torch_parametrizations.pt")
def test_pytorch_parametrizations(path, launches):
    for parametrization, weight in load(path):
        torch.testing.assert_close(parametrization(), weight)
    assert len(launches) == 2


@in_each_release("torch_unparametrized.pt")
def test_hooks_that_a_removed_parametrization_has_left(path):
    model, inputs, y = load(path)
    model.load_state_dict(model.state_dict())  # This calls them.
    torch.testing.assert_close(model(*inputs), y)


@in_each_release("torch_statistics.pt")
def test_pytorch_statistics(path):
    statistics, x, y = load(path)
    torch.testing.assert_close(nk.functional.group_norm(x, 2, statistics=statistics), y)


@in_each_release("numpy_statistics.pickle")
def test_numpy_statistics(path):
    statistics, x, y = load(path)
    np.testing.assert_allclose(normkit.numpy.group_norm(x, 2, statistics=statistics), y)


def assert_paddle_model_gives(model, x, y):
    import paddle

    np.testing.assert_allclose(model(paddle.to_tensor(x)).numpy(), y, rtol=1e-4, atol=1e-5)


@in_each_release("paddle_model.pickle")
def test_paddle_model_and_checkpoint(path, launches):
    import paddle

    model, x, y = load(path)
    assert_paddle_model_gives(model, x, y)
    assert len(launches) == 10
    for parameter in model.parameters():
        parameter.set_value(paddle.ones_like(parameter))
    assert model.set_state_dict(paddle.load(str(path.with_suffix(".pdparams")))) == ([], [])
    assert_paddle_model_gives(model, x, y)


@in_each_release("paddle_model.pickle")
def test_a_pickled_paddle_model_can_be_unpatched_and_lose_its_weight_norm(path, launches):
    from normkit.paddle import unpatch, utils

    model, x, y = load(path)
    unpatch(model)
    assert set(utils.remove_weight_norm(model[1]).state_dict()) == {"weight", "bias"}
    launches.clear()
    assert_paddle_model_gives(model, x, y)
    assert len(launches) == 3  # Those of the three norms that were built as normkit's.


@in_each_release("paddle_options.pickle")
def test_paddle_layers_with_normkits_options(path, launches):
    assert_paddle_model_gives(*load(path))
    assert len(launches) == 5


@in_each_release("paddle_model.pickle")
def test_paddle_pickles_of_today_hold_no_new_private_name(path):
    assert private_names_in(pickle.dumps(load(path))) <= PRIVATE_NAMES["5e4eb0a"]


@in_each_release("paddle_model.pickle")
def test_unpickling_a_paddle_model_may_be_what_imports_normkit(path, python):
    python(f"import pickle; pickle.load(open({str(path)!r}, 'rb'))")


@pytest.mark.parametrize("kind", ["plain", "master"])
def test_a_paddle_optimizer_resumes_after_the_changelogs_step(kind, tmp_path, monkeypatch):
    import paddle

    changelog = (STORED.parents[1] / "CHANGELOG.md").read_text()
    (migration,) = re.findall(r"```python\n([^`]*pdopt[^`]*)```", changelog)
    path = STORED / "2a91ffd" / f"paddle_{kind}.pickle"
    for suffix in ".pdparams", ".pdopt":
        shutil.copy(path.with_suffix(suffix), tmp_path / f"model{suffix}")
    monkeypatch.chdir(tmp_path)
    build = runpy.run_path(str(STORED / "make.py"))["paddle_training"]
    with paddle.utils.unique_name.guard():
        model, optimizer, step = build(is_half=kind == "master")
        assert model.set_state_dict(paddle.load("model.pdparams")) == ([], [])
        exec(textwrap.dedent(migration), {"paddle": paddle, "model": model, "optimizer": optimizer})
        np.testing.assert_equal(step(), load(path))
