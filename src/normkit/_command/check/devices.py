"""`normkit check` compares every kernel family with the float64 reference, on each device.

Kernels are compiled for the processor or GPU that runs them, which the project's tests may never
have seen. This lets a user check theirs without a checkout.
"""

import importlib.util
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from rich.console import Console

import normkit.numpy
from normkit import _ops, _reference
from normkit._command import info
from normkit._command.check import layers, training
from normkit._command.check.arguments import NUMPY_NAMES, Floats, channels_last, keywords_for
from normkit._devices import INTERPRETED
from normkit._devices.layer_samples import LAYER_SAMPLES, TRAINING_SAMPLES
from normkit._devices.samples import AFFINE, PUBLIC_SAMPLES, RUNNING, Sample

_BOUNDS = dict(_reference.TOLERANCES)
if INTERPRETED:  # Triton's interpreter truncates bfloat16 where a card rounds it.
    _BOUNDS["bfloat16"] = 2e-6 + 2**-7


_CONSTANTS = *RUNNING, "u", "v"  # These arrays have no gradients.
_TORCH_NAMES = NUMPY_NAMES | {"axis": "dim", "max_norm": "maxnorm"}


class _Inputs(NamedTuple):
    x: Floats
    arrays: Mapping[str, Floats]
    dy: Floats


_Runner = Callable[[Sample, _Inputs], list[Floats]]
"""A runner returns the result, the input's gradient, and the gradient of each trained array."""


def _differentiate(vjp: Callable[..., Any], sample: Sample, inputs: _Inputs) -> list[Floats]:
    """Runs a `_vjp` function of `normkit.numpy`, or its namesake in the reference."""
    keywords = keywords_for(sample, inputs.arrays, NUMPY_NAMES)
    if sample.record is _ops.SpectralNorm:
        keywords["n_power_iterations"] = 0
    results, pullback = vjp(inputs.x, **keywords)
    gradients = pullback(inputs.dy)
    dx, *positional = gradients
    by_name = dict(zip(inputs.arrays, positional, strict=False))
    # The gradients of keyword arrays are attributes of the tuple.
    for name in inputs.arrays:
        if (gradient := getattr(gradients, name, None)) is not None:
            by_name[name] = gradient
    if (modulation := getattr(gradients, "modulation", None)) is not None:
        by_name["scale"], by_name["shift"] = modulation
    y = results[0] if isinstance(results, tuple) else results
    return [y, dx, *(by_name[name] for name in inputs.arrays if name not in _CONSTANTS)]


def _with_numpy(sample: Sample, inputs: _Inputs) -> list[Floats]:
    return _differentiate(getattr(normkit.numpy, f"{sample.record.name}_vjp"), sample, inputs)


def _with_torch(device: str, sample: Sample, inputs: _Inputs) -> list[Floats]:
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
    keywords = keywords_for(sample, tensors, _TORCH_NAMES)
    if sample.record is _ops.InstanceNorm:
        keywords["use_input_stats"] = keywords.pop("training")
    if sample.record is _ops.BatchNorm:
        keywords = dict.fromkeys(RUNNING) | keywords
    if sample.record is _ops.SpectralNorm:
        results = spectral.normalize(x, tensors["u"], tensors["v"], count=0, eps=0.0, dim=0)
    else:
        results = getattr(functional, sample.record.name)(x, **keywords)
    y = results[0] if isinstance(results, tuple) else results
    gradients = torch.autograd.grad(y, leaves, convert(inputs.dy))
    return [tensor.detach().cpu().double().numpy() for tensor in (y, *gradients)]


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


def _make_inputs(sample: Sample) -> _Inputs:
    random = np.random.default_rng(0)
    dtype = ml_dtypes.bfloat16 if sample.dtype == "bfloat16" else np.dtype(sample.dtype)
    drawn = {name: random.standard_normal(shape) for name, shape in sample.shapes.items()}
    x, dy = drawn.pop("x") + sample.mean, random.standard_normal(sample.shape)
    if sample.channels_last:
        x = channels_last(x)
    # Positive constants make a valid variance, and keep sigma = u · W v far from zero.
    arrays = {name: np.exp(own / 2) if name in _CONSTANTS else own for name, own in drawn.items()}
    converted = {name: array.astype(dtype) for name, array in arrays.items()}
    return _Inputs(x.astype(dtype), converted, dy.astype(dtype))


def _label(sample: Sample) -> str:
    words = [sample.record.name, str(sample.shape), sample.dtype]
    if sample.channels_last:
        words.append("channels-last")
    words += [name for name in sample.arrays if name not in AFFINE]
    shown = "activation", "training", "p", "beta"
    words += [f"{name}={sample.attributes[name]}" for name in shown if name in sample.attributes]
    return " ".join(words)


def _error(sample: Sample, run: _Runner) -> float:
    """Returns the largest error in the result or a gradient, over that tensor's largest value."""
    inputs = _make_inputs(sample)
    # PyTorch's renorm adds to the norm, and NumPy's does not.
    extra = {"eps": 1e-7} if sample.record is _ops.Renorm and run is not _with_numpy else {}
    reference = partial(getattr(_reference, sample.record.name), **extra)
    pairs = zip(run(sample, inputs), _differentiate(reference, sample, inputs), strict=True)
    return float(np.max([abs(found - true).max() / abs(true).max() for found, true in pairs]))


def main() -> None:
    console = Console(highlight=False, soft_wrap=True)
    console.print(", ".join(f"{name} {version}" for name, version in info.versions().items()))
    passed = []

    def report(error: float, bound: float, label: str) -> None:
        passed.append(error <= bound)
        verdict = "[green]ok[/]   " if passed[-1] else "[red]WRONG[/]"
        console.print(f"  {verdict} {error:.1e}  {label}")

    for device, run in _devices(console):
        console.print(device, style="bold")
        for sample in PUBLIC_SAMPLES:
            report(_error(sample, run), _BOUNDS[sample.dtype], _label(sample))
        for layer in LAYER_SAMPLES + TRAINING_SAMPLES if device == "cpu" else ():
            error = training.error(layer) if layer.trains else layers.error(layer)
            report(error, _reference.CONVOLUTION_TOLERANCE, layers.label(layer))
    if not all(passed):
        raise SystemExit(f"FAILED: {sum(passed)} of {len(passed)} checks are within their bounds.")
    console.print(f"PASSED: all {len(passed)} checks are within their bounds.")
