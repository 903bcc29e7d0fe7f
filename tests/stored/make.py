"""Writes one release's stored files: `python make.py FOLDER`, with that release installed.

Each file holds an object, an input and the result that the release gave. Never rewrite a folder.
`python make.py FOLDER WRITER...` writes only some files, for a kind that an older folder lacks.
"""

import pickle
import sys
import types
from pathlib import Path

import numpy as np


def torch_files(folder):
    import torch
    from diffusers.models.resnet import ResnetBlock2D
    from torch import nn
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    import normkit.torch as nk

    torch.manual_seed(0)
    x = torch.randn(2, 4, 3, 3)
    patched = nn.Sequential(
        *(nn.utils.weight_norm(nn.Conv2d(4, 4, 1)), nn.GroupNorm(2, 4), nn.SiLU()),
        *(nn.utils.spectral_norm(nn.Conv2d(4, 4, 1)), nn.BatchNorm2d(4), nn.ReLU()),
        *(nn.InstanceNorm2d(4), nn.LocalResponseNorm(3), nn.LayerNorm(3), nn.RMSNorm(3)),
        *(LlamaRMSNorm(3), GemmaRMSNorm(3)),
    )
    nk.patch(patched)
    patched.forward = types.MethodType(type(patched).forward, patched)  # as accelerate leaves it
    own = nn.Sequential(
        *(nk.GroupNorm(2, 4, activation="mish"), nk.BatchNorm2d(4, activation="gelu")),
        *(nk.InstanceNorm2d(4, affine=True), nk.SyncBatchNorm(4), nk.LocalResponseNorm(2)),
        *(nk.LayerNorm(4, channel_axis=1), nk.RMSNorm(3)),
    )
    block = nk.patch(ResnetBlock2D(in_channels=4, temb_channels=None, groups=2))
    weights = nn.Sequential(
        nk.parametrizations.weight_norm(nn.Conv2d(4, 4, 1)),
        nk.parametrizations.spectral_norm(nn.Conv2d(4, 4, 1)),
    )
    models = {"patched": (patched, (x,)), "own": (own, (x,)), "block": (block, (x, None))}
    with torch.no_grad():
        for name, (model, inputs) in (models | {"weights": (weights, (x,))}).items():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter) / 4)
            model(*inputs)
            y = model.eval()(*inputs)
            stored = model.state_dict() if name == "weights" else model
            torch.save((stored, inputs, y), folder / f"torch_{name}.pt")
        statistics = nk.functional.group_statistics(x, 2)
        torch.save((statistics, x, torch.group_norm(x, 2)), folder / "torch_statistics.pt")


def torch_wrapped_file(folder):
    """Writes a patched norm whose `forward` accelerate has wrapped, so the pickle holds ours."""
    import torch
    from accelerate.hooks import ModelHook, add_hook_to_module
    from torch import nn

    import normkit.torch as nk

    torch.manual_seed(0)
    x = torch.randn(2, 4, 3, 3)
    norm = add_hook_to_module(nk.patch(nn.GroupNorm(2, 4)), ModelHook())
    # Without accelerate's own parts, the file opens whatever its version.
    del norm.forward, norm._hf_hook
    with torch.no_grad():
        torch.save((norm, (x,), norm._old_forward(x)), folder / "torch_wrapped.pt")


def torch_rewritten_file(folder):
    """Writes modules whose `forward` the first releases' `patch` derived from its source.

    One is a block, whose `forward` accelerate has wrapped. The other is a subclass of a norm.
    """
    import torch
    from accelerate.hooks import ModelHook, add_hook_to_module
    from diffusers.models.resnet import ResnetBlock2D
    from transformers import BitConfig
    from transformers.models.bit.modeling_bit import BitGroupNormActivation

    import normkit.torch as nk

    torch.manual_seed(0)
    x = torch.randn(2, 4, 3, 3)
    block = nk.patch(ResnetBlock2D(in_channels=4, temb_channels=None, groups=2)).eval()
    add_hook_to_module(block, ModelHook())
    del block.forward, block._hf_hook
    norm = nk.patch(BitGroupNormActivation(BitConfig(num_groups=2), 4))
    with torch.no_grad():
        stored = block, norm, x, norm(block._old_forward(x, None))
    torch.save(stored, folder / "torch_rewritten.pt")


def torch_parametrization_files(folder):
    """Writes the parts of parametrized modules, which cannot be pickled whole, and what is left."""
    import torch
    from torch import nn
    from torch.nn.utils import parametrize

    import normkit.torch as nk

    torch.manual_seed(0)
    x = torch.randn(2, 4, 3, 3)
    model = nn.Sequential(
        nk.parametrizations.weight_norm(nn.Conv2d(4, 4, 1)),
        nk.parametrizations.spectral_norm(nn.Conv2d(4, 4, 1)),
    ).eval()
    with torch.no_grad():
        parts = [(layer.parametrizations.weight, layer.weight) for layer in model]
        torch.save(parts, folder / "torch_parametrizations.pt")
        for layer in model:
            parametrize.remove_parametrizations(layer, "weight")
        torch.save((model, (x,), model(x)), folder / "torch_unparametrized.pt")


def numpy_files(folder):
    import normkit.numpy as nk

    x = np.random.default_rng(0).standard_normal((2, 4, 5))
    stored = nk.group_statistics(x, 2), x, nk.group_norm(x, 2)
    (folder / "numpy_statistics.pickle").write_bytes(pickle.dumps(stored))


def paddle_files(folder):
    import paddle
    from paddle import nn

    import normkit.paddle as nk

    paddle.seed(0)
    patched = nn.Sequential(
        *(nn.utils.weight_norm(nn.Conv2D(4, 4, 1)), nn.GroupNorm(2, 4), nn.BatchNorm2D(4)),
        *(nn.utils.spectral_norm(nn.Conv2D(4, 4, 1)), nn.InstanceNorm2D(4), nn.LayerNorm(3)),
    )
    model = nn.Sequential(
        nk.patch(patched),
        nk.utils.weight_norm(nn.Conv2D(4, 4, 1)),
        nk.utils.spectral_norm(nn.Conv2D(4, 4, 1)),
        *(nk.GroupNorm(2, 4, activation="silu"), nk.LocalResponseNorm(3)),
    )
    x = paddle.randn([2, 4, 3, 3])
    with paddle.no_grad():
        model(x)
        model.eval()
        y = model(x)
    (folder / "paddle_model.pickle").write_bytes(pickle.dumps((model, x.numpy(), y.numpy())))
    paddle.save(model.state_dict(), str(folder / "paddle_model.pdparams"))


def paddle_options_file(folder):
    """Writes layers with normkit's own options, and a `Sequential` with a fused pair."""
    import paddle
    from paddle import nn

    import normkit.paddle as nk

    paddle.seed(0)
    model = nn.Sequential(
        nk.patch(nn.Sequential(nn.GroupNorm(2, 4), nn.Silu())),
        nk.BatchNorm2D(4, activation="gelu"),
        nk.InstanceNorm2D(4, activation=("leaky_relu", 0.2)),
        nk.BatchNorm(4, act="relu"),
        nk.LayerNorm(4, channel_axis=1),
    )
    x = paddle.randn([2, 4, 3, 3])
    with paddle.no_grad():
        model(x)
        model.eval()
        y = model(x)
    (folder / "paddle_options.pickle").write_bytes(pickle.dumps((model, x.numpy(), y.numpy())))


def paddle_training(is_half):
    """Returns a model under weight norm, its optimizer, and a function that takes one step."""
    import paddle
    from paddle import nn

    import normkit.paddle as nk

    class Momentum(paddle.optimizer.Momentum):
        """Paddle's optimizer with an update in Python, as no CPU kernel takes master weights."""

        def _append_optimize_op(self, block, pair):
            parameter, gradient = pair
            master = self._master_weights.get(parameter.name, parameter)
            velocity = self._get_accumulator_master("velocity", parameter)
            velocity.set_value(velocity * 0.9 + gradient.astype("float32"))
            master.set_value(master - velocity * 0.1)
            parameter.set_value(master.astype(parameter.dtype))

    paddle.seed(0)
    first = nn.Linear(4, 4, bias_attr=nn.initializer.Constant(1.0))
    nk.utils.weight_norm(nk.utils.weight_norm(first), "bias", None)
    named = nn.Linear(4, 4, weight_attr="fc", bias_attr="fc_bias")
    patched = nk.patch(nn.utils.weight_norm(nn.Linear(4, 4)))
    model = nn.Sequential(first, nk.utils.weight_norm(named), patched)
    optimizer = Momentum(0.1, parameters=model.parameters(), multi_precision=is_half)
    if is_half:
        model.to(dtype="bfloat16")

    def step():
        for parameter in model.parameters():
            parameter.grad = parameter.detach().clone()
        optimizer.step()
        return {key: t.astype("float32").numpy() for key, t in model.state_dict().items()}

    return model, optimizer, step


def paddle_training_files(folder):
    """Writes checkpoints after one step, and the parameters after the next."""
    import paddle

    for name, is_half in ("plain", False), ("master", True):
        with paddle.utils.unique_name.guard():
            model, optimizer, step = paddle_training(is_half)
            step()
            paddle.save(model.state_dict(), str(folder / f"paddle_{name}.pdparams"))
            paddle.save(optimizer.state_dict(), str(folder / f"paddle_{name}.pdopt"))
            (folder / f"paddle_{name}.pickle").write_bytes(pickle.dumps(step()))


WRITERS = (
    numpy_files,
    torch_files,
    torch_wrapped_file,
    torch_rewritten_file,
    torch_parametrization_files,
    paddle_files,
    paddle_options_file,
    paddle_training_files,
)

if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir()
    chosen = sys.argv[2:]
    for write in WRITERS:
        if not chosen or write.__name__ in chosen:
            write(target)
