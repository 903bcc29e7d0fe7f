"""`normkit check`: every kernel family against the float64 reference, on each device present.

Kernels are compiled for the processor or GPU that runs them, which the project's tests may never
have seen. This lets a user check theirs without a checkout.
"""

import importlib.util
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from rich.console import Console

from normkit import _reference
from normkit._command import info
from normkit._devices import INTERPRETED

Floats = NDArray[np.floating]
_Axes = Mapping[str, tuple[int, ...] | None]
"""For each array, the axes of the input whose sizes it has. None stands for all of them."""

_BOUNDS = dict(_reference.TOLERANCES)
if INTERPRETED:  # Triton's interpreter truncates bfloat16 where a card rounds it.
    _BOUNDS["bfloat16"] = 2e-6 + 2**-7


class _Sample(NamedTuple):
    """A call without its data, in the names of `normkit.numpy`."""

    operator: str
    shape: tuple[int, ...]
    attributes: Mapping[str, object]
    arrays: _Axes
    dtype: str = "float32"
    channels_last: bool = False
    mean: float = 0.0

    def keywords(self, arrays: Mapping[str, object]) -> dict[str, object]:
        keywords = {**self.attributes, **arrays}
        if "scale" in keywords:
            keywords["modulation"] = keywords.pop("scale"), keywords.pop("shift")
        return keywords

    @property
    def label(self) -> str:
        words = [self.operator, str(self.shape), self.dtype]
        if self.channels_last:
            words.append("channels-last")
        words += [name for name in self.arrays if name not in (*_AFFINE, *_CONSTANTS, "g")]
        if "activation" in self.attributes:
            words.append(str(self.attributes["activation"]))
        return " ".join(words)


_WEIGHT: _Axes = {"weight": (1,)}
_AFFINE: _Axes = {"weight": (1,), "bias": (1,)}
_MODULATION: _Axes = {"scale": (0, 1), "shift": (0, 1)}
_CONSTANTS = "u", "v"  # They have no gradients.
_SILU = {"activation": "silu"}
_OVER_CHANNELS = {"normalized_shape": 40, "channel_axis": 1}

# Each family in both layouts, with reductions small enough for one task and large enough for many.
_SAMPLES = [
    _Sample("group_norm", (2, 8, 7, 7), {"num_groups": 4}, _AFFINE, mean=1e4),
    _Sample("group_norm", (1, 6, 131, 133), {"num_groups": 2}, _AFFINE, mean=1e4),
    _Sample(
        "group_norm", (1, 40, 61, 63), {"num_groups": 4}, _AFFINE, "bfloat16", channels_last=True
    ),
    _Sample("group_norm", (70, 48), {"num_groups": 2}, _AFFINE, "float16"),
    _Sample("instance_norm", (2, 8, 7, 7), {}, _AFFINE),
    _Sample("batch_norm", (5, 6, 31, 33), {}, _AFFINE, mean=1e4),
    _Sample("layer_norm", (70, 333), {"normalized_shape": 333}, _AFFINE, mean=1e4),
    _Sample("rms_norm", (3, 9001), {"normalized_shape": 9001}, _WEIGHT, "bfloat16"),
    _Sample("local_response_norm", (2, 70, 9, 9), {"size": 5, "alpha": 0.5}, {}),
    _Sample(
        "local_response_norm",
        (2, 24, 9, 9),
        {"size": 4, "alpha": 0.5},
        {},
        "bfloat16",
        channels_last=True,
    ),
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
        {**_AFFINE, "shortcut": None},
        channels_last=True,
    ),
    _Sample(
        "group_norm",
        (2, 32, 9, 9),
        {"num_groups": 2, **_SILU},
        {**_AFFINE, **_MODULATION, "offset": (0, 1)},
    ),
    _Sample(
        "layer_norm",
        (2, 40, 50),
        {**_OVER_CHANNELS, "activation": "gelu"},
        {**_AFFINE, **_MODULATION},
        channels_last=True,
    ),
    _Sample("rms_norm", (2, 40, 50), _OVER_CHANNELS, {**_WEIGHT, "gate": None}, "bfloat16"),
    _Sample(
        "rms_norm",
        (70, 333),
        {"normalized_shape": 333, "gate_first": True},
        {**_WEIGHT, "gate": None},
    ),
    _Sample("normalize", (2, 40, 50), _SILU, _AFFINE),
]


class _Inputs(NamedTuple):
    x: Floats
    arrays: Mapping[str, Floats]
    dy: Floats


_Runner = Callable[[_Sample, _Inputs], list[Floats]]
"""Returns the result, the input's gradient, and then the gradient of each trained array."""

_Vjp = Callable[..., tuple[Floats, Callable[[Floats], tuple[Floats, ...]]]]


def _differentiate(vjp: _Vjp, sample: _Sample, inputs: _Inputs) -> list[Floats]:
    y, pullback = vjp(inputs.x, **sample.keywords(inputs.arrays))
    gradients = pullback(inputs.dy)
    dx, *positional = gradients
    by_name = dict(zip(inputs.arrays, positional, strict=False))
    # The gradients of keyword arrays are attributes of the tuple.
    for name in inputs.arrays:
        if (gradient := getattr(gradients, name, None)) is not None:
            by_name[name] = gradient
    if (modulation := getattr(gradients, "modulation", None)) is not None:
        by_name["scale"], by_name["shift"] = modulation
    return [y, dx, *(by_name[name] for name in inputs.arrays if name not in _CONSTANTS)]


def _with_numpy(sample: _Sample, inputs: _Inputs) -> list[Floats]:
    import normkit.numpy

    return _differentiate(getattr(normkit.numpy, f"{sample.operator}_vjp"), sample, inputs)


def _with_torch(device: str, sample: _Sample, inputs: _Inputs) -> list[Floats]:
    import torch

    from normkit.torch import functional
    from normkit.torch._layers import spectral

    def convert(array: Floats) -> torch.Tensor:
        return torch.from_numpy(array.astype(np.float64)).to(device, getattr(torch, sample.dtype))

    x = convert(inputs.x)
    tensors = {name: convert(array) for name, array in inputs.arrays.items()}
    leaves = [x, *(tensor for name, tensor in tensors.items() if name not in _CONSTANTS)]
    for leaf in leaves:
        leaf.requires_grad_()
    names = {"axis": "dim", "max_norm": "maxnorm"}
    keywords = {names.get(name, name): value for name, value in sample.keywords(tensors).items()}
    if sample.operator == "spectral_norm":  # along axis 0, without a power iteration
        y = spectral.normalize(x, tensors["u"], tensors["v"], 0, eps=0.0, dim=0)
    else:
        if sample.operator == "batch_norm":
            keywords.update(running_mean=None, running_var=None, training=True)
        y = getattr(functional, sample.operator)(x, **keywords)
    results = y, *torch.autograd.grad(y, leaves, convert(inputs.dy))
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
            if reason := routes.why_gpu_index_unsupported(index):
                console.print(f"{name}: not checked, since it runs PyTorch's operators: {reason}")
            else:
                yield name, partial(_with_torch, f"cuda:{index}")
                # The framework's operators have then passed the checks in the kernels' place.
                if reason := routes.why_gpu_index_unsupported(index):
                    raise SystemExit(f"FAILED: the kernels were turned off on {name}: {reason}")


def _make_inputs(sample: _Sample) -> _Inputs:
    random = np.random.default_rng(0)
    dtype = ml_dtypes.bfloat16 if sample.dtype == "bfloat16" else np.dtype(sample.dtype)
    x = (random.standard_normal(sample.shape) + sample.mean).astype(dtype)
    dy = random.standard_normal(sample.shape).astype(dtype)
    if sample.channels_last:
        x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    arrays = {}
    for name, axes in sample.arrays.items():
        shape = sample.shape if axes is None else [sample.shape[axis] for axis in axes]
        mean = 1 if name in _CONSTANTS else 0  # so that sigma = u · W v is far from 0
        arrays[name] = (random.standard_normal(shape) + mean).astype(dtype)
    return _Inputs(x, arrays, dy)


def _error(sample: _Sample, run: _Runner) -> float:
    """The largest error in the result or a gradient, over that tensor's largest value."""
    inputs = _make_inputs(sample)
    # PyTorch's renorm adds to the norm, and NumPy's does not.
    extra = {"eps": 1e-7} if sample.operator == "renorm" and run is not _with_numpy else {}
    reference = partial(getattr(_reference, sample.operator), **extra)
    pairs = zip(run(sample, inputs), _differentiate(reference, sample, inputs), strict=True)
    return float(np.max([abs(found - true).max() / abs(true).max() for found, true in pairs]))


def main() -> None:
    console = Console(highlight=False)
    console.print(", ".join(f"{name} {version}" for name, version in info.versions().items()))
    passed = []
    for device, run in _devices(console):
        console.print(device, style="bold")
        for sample in _SAMPLES:
            error = _error(sample, run)
            passed.append(error <= _BOUNDS[sample.dtype])
            verdict = "[green]ok[/]   " if passed[-1] else "[red]WRONG[/]"
            console.print(f"  {verdict} {error:.1e}  {sample.label}")
    if not all(passed):
        raise SystemExit(f"FAILED: {sum(passed)} of {len(passed)} checks are within their bounds.")
    console.print(f"PASSED: all {len(passed)} checks are within their bounds.")
