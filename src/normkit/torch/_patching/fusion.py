"""Fuses a norm with the activation after it, deciding anew on each call.

Neither module changes its meaning, so an activation that serves other call sites stays safe.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as every_module
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from normkit.torch import _forwards, _modules
from normkit.torch._patching.norms import GUARDED, REFUSALS

NORMS = nn.GroupNorm, _BatchNorm, _InstanceNorm

# A converted module's `forward`, that of normkit's own module, and what takes an activation.
_FUSABLE = (
    (GUARDED[nn.GroupNorm], _modules.GroupNorm.forward, _forwards.group_norm),
    (GUARDED[_BatchNorm], _modules._BatchNorm.forward, _forwards.batch_norm),
    (GUARDED[_InstanceNorm], _modules._InstanceNorm.forward, _forwards.instance_norm),
)
_ACTIVATIONS = {nn.SiLU: "silu", nn.ReLU: "relu", nn.Mish: "mish"}


def activation(module: Any) -> str | None:
    """The name of what the module computes, if a kernel can compute it."""
    cls = type(module)
    if cls is nn.GELU:
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(module.approximate)
    if cls.__module__ != "transformers.activations":
        return _ACTIVATIONS.get(cls)
    if cls.__name__ == "GELUActivation" and module.act is F.gelu:
        return "gelu"
    return "silu" if cls.__name__ == "SiLUActivation" else None


def _is_watched(module: nn.Module) -> bool:
    """Whether calling it does anything but run its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or type(module).__call__ is not nn.Module.__call__
        or type(module)._call_impl is not nn.Module._call_impl
        or "forward" in module.__dict__
        or module._compiled_call_impl is not None
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def _fused(norm: Any, following: Any, x: Any) -> Tensor | None:
    """None where both modules must be called."""
    if not isinstance(norm, NORMS):
        return None
    method = type(norm).forward
    for converted, own, function in _FUSABLE:
        if method is converted or (method is own and norm.activation is None):
            name = activation(following)
            if not name or _is_watched(norm) or _is_watched(following):
                return None
            try:
                return function(norm, x, name) if isinstance(x, torch.Tensor) else None  # type: ignore[operator]
            except REFUSALS:
                return None
    return None


def pair(norm: Any, following: Any, x: Any) -> Any:
    """`following(norm(x))`."""
    y = _fused(norm, following, x)
    return following(norm(x)) if y is None else y


def forward(self: nn.Sequential, input: Any) -> Any:
    """That of a converted `nn.Sequential`. Pickles find a bound method by this name."""
    modules, is_done = list(self), False
    for index, module in enumerate(modules):
        if is_done:
            is_done = False
            continue
        y = _fused(module, modules[index + 1], input) if index + 1 < len(modules) else None
        input, is_done = module(input) if y is None else y, y is not None
    return input


def own_group_norm(self: nn.GroupNorm, following: Any, x: Any) -> Any:
    """`following(F.group_norm(x, ...))`, in the `forward` of a subclass of `nn.GroupNorm`."""
    name = activation(following)
    if name and not _is_watched(following):
        try:
            return _forwards.group_norm(self, x, name)
        except REFUSALS:
            pass
    return following(GUARDED[nn.GroupNorm](self, x))
