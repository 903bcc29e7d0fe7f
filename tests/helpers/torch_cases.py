"""The table of cases, in PyTorch's terms."""

from types import SimpleNamespace

import cases
import numpy as np
import torch
import torch.nn.functional as F

from normkit.torch import functional
from normkit.torch._layers import spectral as _spectral

_RENAMED = {"x": "input", "axis": "dim", "max_norm": "maxnorm"}


def activate(y, activation):
    if activation == "gelu_tanh":
        return F.gelu(y, approximate="tanh")
    name, *slope = activation if isinstance(activation, tuple) else [activation]
    return y if name is None else getattr(F, name)(y, *slope)


def _activated(operator):
    """PyTorch's operator with normkit's extras, each sample on its own if they have lengths."""

    def function(
        input,
        weight,
        bias,
        activation=None,
        lengths=None,
        modulation=None,
        offset=None,
        shortcut=None,
        **keywords,
    ):
        if offset is not None:
            input = input + offset.reshape(*offset.shape, *[1] * (input.ndim - 2))
        if weight is None and bias is not None:
            weight = torch.ones_like(bias)
        keywords |= {"weight": weight, "bias": bias}
        if lengths is None:
            y = operator(input, **keywords)
        else:
            clips = (input[i : i + 1, :, :length] for i, length in enumerate(lengths))
            clips = (
                operator(clip.contiguous(), **keywords) if clip.numel() else clip for clip in clips
            )
            y = torch.cat([F.pad(clip, (0, input.shape[2] - clip.shape[2])) for clip in clips])
        if modulation:
            scale, shift = (m.reshape(*m.shape, *[1] * (y.ndim - 2)) for m in modulation)
            y = y * (1 + scale) + shift
        y = activate(y if shortcut is None else y + shortcut, activation)
        return (
            y * (torch.arange(y.shape[2]) < torch.tensor(lengths)[:, None, None]) if lengths else y
        )

    return function


def _on_any_axis(operator):
    def function(
        input,
        residual=None,
        channel_axis=None,
        activation=None,
        modulation=None,
        gate=None,
        gate_first=False,
        **keywords,
    ):
        h = input if residual is None else input + residual
        h, axis = (
            h * F.silu(gate) if gate_first else h,
            -1 if channel_axis is None else channel_axis,
        )
        y = operator(h if channel_axis is None else h.movedim(axis, -1), **keywords)
        y = y if channel_axis is None else torch.empty_like(input).copy_(y.movedim(-1, axis))
        if modulation:
            sizes = [size if a in (0, axis % y.ndim) else 1 for a, size in enumerate(y.shape)]
            scale, shift = (m if m.ndim == y.ndim else m.reshape(sizes) for m in modulation)
            y = y * (1 + scale) + shift
        y = activate(y, activation)
        return y if gate is None or gate_first else y * F.silu(gate)

    return function


def _normalize(input, p, dim, weight, bias, activation):
    y, sizes = F.normalize(input, p, dim), [-1] + [1] * (input.ndim - 1 - dim % input.ndim)
    y = y if weight is None else y * weight.reshape(sizes)
    return activate(y if bias is None else y + bias.reshape(sizes), activation)


def _spectral_norm(weight, u, v, dim):
    return (weight / (u @ weight.movedim(dim, 0).flatten(1) @ v)).contiguous()


NATIVE = SimpleNamespace(
    group_norm=_activated(F.group_norm),
    instance_norm=_activated(F.instance_norm),
    batch_norm=_activated(F.batch_norm),
    **dict.fromkeys(("layer_norm", "add_layer_norm"), _on_any_axis(F.layer_norm)),
    **dict.fromkeys(("rms_norm", "add_rms_norm"), _on_any_axis(F.rms_norm)),
    local_response_norm=F.local_response_norm,
    normalize=_normalize,
    renorm=torch.renorm,
    weight_norm=lambda v, g, dim: torch._weight_norm(v, g, -1 if dim is None else dim),
    spectral_norm=_spectral_norm,
)
OURS = SimpleNamespace(
    **{name: getattr(functional, name) for name in functional.__all__ if "norm" in name},
    spectral_norm=lambda weight, u, v, dim: _spectral.normalize(weight, u, v, 0, 0.0, dim),
)


def to_tensor(array, device="cpu"):
    if array is None:
        return None
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def to_array(tensor):
    return None if tensor is None else tensor.detach().cpu().double().numpy()


def function_of(case, library=OURS):
    """A function of the case's tensors alone."""
    operator, named = getattr(library, case.operator), case.keywords
    renamed = _RENAMED | ({"training": "use_input_stats"} if "instance" in case.operator else {})
    constants = {name: torch.from_numpy(array) for name, array in case.constants().items()}
    absent = dict.fromkeys(("running_mean", "running_var") if "batch" in case.operator else ())

    def function(*tensors):
        keywords = absent | named(tensors) | {n: t.to(tensors[0]) for n, t in constants.items()}
        keywords.pop("n_power_iterations", None)
        return cases.first(operator(**{renamed.get(n, n): v for n, v in keywords.items()}))

    return function


def leaves(arrays, device="cpu"):
    return [None if a is None else to_tensor(a, device).requires_grad_() for a in arrays]


def differentiate(function, tensors, dy):
    """The result, and a gradient or None for each tensor."""
    y = function(*tensors)
    wanted = [tensor is not None and tensor.requires_grad for tensor in tensors]
    inputs = [tensor for tensor, is_wanted in zip(tensors, wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(y, inputs, dy.to(y.dtype)))
    return [y, *(next(found) if is_wanted else None for is_wanted in wanted)]


def results(case, arrays, dy, function=None, device="cpu"):
    found = differentiate(
        function or function_of(case), leaves(arrays, device), to_tensor(dy, device)
    )
    return [to_array(tensor) for tensor in found]


def expected(case, arrays, dy):
    return case.expected(arrays, dy, **({"eps": 1e-7} if case.operator == "renorm" else {}))
