"""Converts a model in place. Each converted module gets a subclass of its own class."""

import importlib
import types
from typing import Any, TypeVar

from torch import Tensor, nn

from normkit.torch import _spectral, functional
from normkit.torch._patching import classes, hand_written
from normkit.torch._patching.norms import REFUSALS

_Module = TypeVar("_Module", bound=nn.Module)

# `torch.nn.utils` hides these two modules behind functions of the same names.
_WeightHook: Any = importlib.import_module("torch.nn.utils.weight_norm").WeightNorm
_SpectralHook: Any = importlib.import_module("torch.nn.utils.spectral_norm").SpectralNorm


class WeightHook(_WeightHook):
    """Pickles name this class and the next."""

    def compute_weight(self, module: nn.Module) -> Any:
        v, g = (getattr(module, f"{self.name}_{suffix}") for suffix in "vg")
        try:
            return functional.weight_norm(v, g, self.dim)
        except REFUSALS:
            return super().compute_weight(module)


class SpectralHook(_SpectralHook):
    def compute_weight(self, module: nn.Module, do_power_iteration: bool) -> Tensor:
        weight, u, v = (getattr(module, f"{self.name}_{suffix}") for suffix in ("orig", "u", "v"))
        if weight.is_complex():
            return super().compute_weight(module, do_power_iteration)
        count = self.n_power_iterations if do_power_iteration else 0
        return _spectral.normalize(weight, u, v, count, self.eps, self.dim, v_first=True)


_HOOKS = {_WeightHook: WeightHook, _SpectralHook: SpectralHook}


def patch(model: _Module) -> _Module:
    """Make the model's norms use normkit, fused with the next activation where that is safe."""
    for module in modules_of("patch", model):
        convert(module)
    return model


def unpatch(model: _Module) -> _Module:
    """Undo `patch`."""
    for module in modules_of("unpatch", model):
        revert(module)
    return model


def modules_of(function: str, model: Any) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        found = type(model).__name__
        raise TypeError(f"{function}: model is a {found}, expected a torch.nn.Module")
    return list(model.modules())


def convert(module: nn.Module) -> None:
    hook: Any
    for hook in module._forward_pre_hooks.values():
        if type(hook) in _HOOKS:
            hook.__class__ = _HOOKS[type(hook)]
    if (converted := classes.converted(module)) is not None:
        _become(module, converted)


def revert(module: nn.Module) -> bool:
    """Whether there was anything to undo."""
    hooks: list[Any] = [h for h in module._forward_pre_hooks.values() if type(h) in _HOOKS.values()]
    for hook in hooks:
        hook.__class__ = type(hook).__base__
    if (original := classes.original(type(module))) is not None:
        vars(module).pop(hand_written.RECIPES, None)
        _become(module, original)
    return bool(hooks or original)


def _become(module: Any, cls: Any) -> None:
    old_forward = type(module).forward
    object.__setattr__(module, "__class__", cls)
    # accelerate keeps the bound method on the instance, where a new class would not reach.
    for name in "forward", "_old_forward":
        method = vars(module).get(name)
        if isinstance(method, types.MethodType) and method.__func__ is old_forward:
            vars(module)[name] = types.MethodType(cls.forward, method.__self__)
