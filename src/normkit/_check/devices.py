"""Every kernel family against the float64 reference, on each device present."""

import importlib.util
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from rich.console import Console

from normkit import _info, _reference
from normkit._backend import INTERPRETED

# Triton's interpreter truncates bfloat16 where a card rounds it.
_BOUNDS = _reference.TOLERANCES | ({"bfloat16": 2e-6 + 2**-7} if INTERPRETED else {})


class _Sample(NamedTuple):
    """Names are `normkit.numpy`'s. An array has some of the input's axes."""

    operator: str
    shape: tuple[int, ...]
    attributes: dict[str, Any]
    arrays: dict[str, tuple[int, ...] | None]  # None: all
    dtype: str = "float32"
    channels_last: bool = False
    mean: float = 0.0

    def keywords(self, arrays: dict[str, Any]) -> dict[str, Any]:
        named = dict(arrays)
        pair = {"modulation": (named.pop("scale"), named.pop("shift"))} if "scale" in named else {}
        return self.attributes | named | pair


_WEIGHT: dict[str, Any] = {"weight": (1,)}
_AFFINE, _MODULATION = _WEIGHT | {"bias": (1,)}, dict.fromkeys(("scale", "shift"), (0, 1))
_SILU, _CHANNELS = {"activation": "silu"}, {"normalized_shape": 40, "channel_axis": 1}

# Each family in both layouts, with reductions small enough for one task and large enough for many.
_SAMPLES = [
    _Sample("group_norm", (2, 8, 7, 7), {"num_groups": 4}, _AFFINE, mean=1e4),
    _Sample("group_norm", (1, 6, 131, 133), {"num_groups": 2}, _AFFINE, mean=1e4),
    _Sample("group_norm", (1, 40, 61, 63), {"num_groups": 4}, _AFFINE, "bfloat16", True),
    _Sample("group_norm", (70, 48), {"num_groups": 2}, _AFFINE, "float16"),
    _Sample("instance_norm", (2, 8, 7, 7), {}, _AFFINE),
    _Sample("batch_norm", (5, 6, 31, 33), {}, _AFFINE, mean=1e4),
    _Sample("layer_norm", (70, 333), {"normalized_shape": 333}, _AFFINE, mean=1e4),
    _Sample("rms_norm", (3, 9001), {"normalized_shape": 9001}, _WEIGHT, "bfloat16"),
    _Sample("local_response_norm", (2, 70, 9, 9), {"size": 5, "alpha": 0.5}, {}),
    _Sample("local_response_norm", (2, 24, 9, 9), {"size": 4, "alpha": 0.5}, {}, "bfloat16", True),
    _Sample("renorm", (40, 300), {"p": 2, "axis": 0, "max_norm": 17.3}, {}),
    _Sample("renorm", (700, 40), {"p": math.inf, "axis": 1, "max_norm": 3.3}, {}),
    _Sample("renorm", (3, 20001), {"p": 2.5, "axis": 0, "max_norm": 1.0}, {}, "float64"),
    _Sample("weight_norm", (16, 20, 11), {"axis": 0}, {"g": (0,)}),
    _Sample("weight_norm", (16, 20, 11), {"axis": 1}, {"g": (1,)}, "float16"),
    _Sample("spectral_norm", (60, 70), {"n_power_iterations": 0}, {"u": (0,), "v": (1,)}, mean=1),
    _Sample(
        "batch_norm",
        (5, 24, 9, 9),
        {"activation": "relu"},
        _AFFINE | {"shortcut": None},
        channels_last=True,
    ),
    _Sample(
        "group_norm",
        (2, 32, 9, 9),
        {"num_groups": 2, **_SILU},
        _AFFINE | _MODULATION | {"offset": (0, 1)},
    ),
    _Sample(
        "layer_norm",
        (2, 40, 50),
        _CHANNELS | {"activation": "gelu"},
        _AFFINE | _MODULATION,
        channels_last=True,
    ),
    _Sample("rms_norm", (2, 40, 50), _CHANNELS, _WEIGHT | {"gate": None}, "bfloat16"),
    _Sample(
        "rms_norm",
        (70, 333),
        {"normalized_shape": 333, "gate_first": True},
        _WEIGHT | {"gate": None},
    ),
    _Sample("normalize", (2, 40, 50), _SILU, _AFFINE),
]
_CONSTANTS = "u", "v"

_Runner = Callable[[_Sample, Any, dict[str, Any], Any], list[Any]]
"""From the input, the other arrays and an upstream gradient to the result and the gradients."""


def _differentiate(vjp: Any, sample: _Sample, x: Any, arrays: dict[str, Any], dy: Any) -> list[Any]:
    y, pullback = vjp(x, **sample.keywords(arrays))
    dx, *positional = gradients = pullback(dy)
    named = dict(zip(arrays, positional, strict=False))
    named |= (
        {name: value for name, value in vars(gradients).items() if value is not None}
        if hasattr(gradients, "__dict__")
        else {}
    )
    named |= dict(zip(_MODULATION, named.get("modulation", ()), strict=False))
    return [y, dx, *(named[name] for name in arrays if name not in _CONSTANTS)]


def _with_numpy(sample: _Sample, *given: Any) -> list[Any]:
    import normkit.numpy

    return _differentiate(getattr(normkit.numpy, f"{sample.operator}_vjp"), sample, *given)


def _with_torch(device: str, sample: _Sample, x: Any, arrays: dict[str, Any], dy: Any) -> list[Any]:
    import torch

    from normkit.torch import functional
    from normkit.torch._layers import spectral

    def convert(array: Any) -> Any:
        return torch.from_numpy(array.astype(np.float64)).to(device, getattr(torch, sample.dtype))

    leaf, tensors = convert(x), {name: convert(array) for name, array in arrays.items()}
    leaves = [
        t.requires_grad_() for name, t in {"x": leaf, **tensors}.items() if name not in _CONSTANTS
    ]
    names = {"axis": "dim", "max_norm": "maxnorm"}
    keywords = {names.get(name, name): value for name, value in sample.keywords(tensors).items()}
    if sample.operator == "spectral_norm":
        y = spectral.normalize(leaf, tensors["u"], tensors["v"], 0, 0.0, 0)
    elif sample.operator == "batch_norm":
        y = functional.batch_norm(leaf, None, None, training=True, **keywords)
    else:
        y = getattr(functional, sample.operator)(leaf, **keywords)
    results = y, *torch.autograd.grad(y, leaves, convert(dy))
    return [result.detach().cpu().double().numpy() for result in results]


def _devices(console: Console) -> Iterator[tuple[str, _Runner]]:
    yield "cpu", _with_numpy
    if importlib.util.find_spec("torch"):
        import torch

        from normkit.torch._kernels import routes

        if INTERPRETED:
            yield "Triton's interpreter", partial(_with_torch, "cpu")
        for index in range(torch.cuda.device_count()):
            name = f"cuda:{index} ({torch.cuda.get_device_name(index)})"
            if obstacle := routes.obstacle_on_gpu(index):
                console.print(f"{name}: not checked, since it runs PyTorch's operators: {obstacle}")
            else:
                yield name, partial(_with_torch, f"cuda:{index}")


def _error(sample: _Sample, run: _Runner) -> float:
    """The largest error in the result or a gradient, over that tensor's largest value."""
    random = np.random.default_rng(0)
    dtype = ml_dtypes.bfloat16 if sample.dtype == "bfloat16" else np.dtype(sample.dtype)
    x, dy = ((random.standard_normal(sample.shape) + m).astype(dtype) for m in (sample.mean, 0))
    if sample.channels_last:
        x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    arrays = {}
    for name, axes in sample.arrays.items():
        shape = sample.shape if axes is None else [sample.shape[axis] for axis in axes]
        arrays[name] = (random.standard_normal(shape) + (name in _CONSTANTS)).astype(dtype)
    # PyTorch's renorm adds to the norm, and NumPy's does not.
    extra = {"eps": 1e-7} if sample.operator == "renorm" and run is not _with_numpy else {}
    reference = partial(getattr(_reference, sample.operator), **extra)
    pairs = zip(
        run(sample, x, arrays, dy), _differentiate(reference, sample, x, arrays, dy), strict=True
    )
    return float(np.max([abs(found - true).max() / abs(true).max() for found, true in pairs]))


def main() -> None:
    console = Console(highlight=False)
    console.print(", ".join(map(" ".join, _info.versions().items())))
    passed = []
    for device, run in _devices(console):
        console.print(device, style="bold")
        for sample in _SAMPLES:
            error = _error(sample, run)
            passed.append(error <= _BOUNDS[sample.dtype])
            layout = "channels-last" if sample.channels_last else ""
            verdict = "[green]ok[/]   " if passed[-1] else "[red]WRONG[/]"
            steps = [name for name in sample.arrays if name not in (*_AFFINE, *_CONSTANTS, "g")]
            words = (
                sample.operator,
                sample.shape,
                sample.dtype,
                layout,
                *steps,
                sample.attributes.get("activation"),
            )
            console.print(f"  {verdict} {error:.1e} ", *map(str, filter(None, words)))
    if not all(passed):
        raise SystemExit(f"FAILED: {sum(passed)} of {len(passed)} checks are within their bounds.")
    console.print(f"PASSED: all {len(passed)} checks are within their bounds.")
