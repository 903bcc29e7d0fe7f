"""Converts a model in place."""

import importlib
import logging
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from normkit.torch import _private, functional
from normkit.torch._layers import spectral
from normkit.torch._patching import classes, forwards, hand_written, norms
from normkit.torch._patching.norms import REFUSALS

_Module = TypeVar("_Module", bound=nn.Module)

# `torch.nn.utils` hides these two modules behind functions of the same names.
_WeightHook: Any = importlib.import_module("torch.nn.utils.weight_norm").WeightNorm
_SpectralHook: Any = importlib.import_module("torch.nn.utils.spectral_norm").SpectralNorm
_REFRESHER = "_normkit_refresher"
_log = logging.getLogger("normkit")


class WeightHook(_WeightHook):
    """Pickles name this class and the next."""

    def compute_weight(self, module: nn.Module) -> Any:
        v, g = (getattr(module, f"{self.name}_{suffix}") for suffix in "vg")
        if torch.compiler.is_compiling():
            return super().compute_weight(module)
        try:
            return functional.weight_norm(v, g, self.dim)
        except REFUSALS:
            return super().compute_weight(module)


class SpectralHook(_SpectralHook):
    def compute_weight(self, module: nn.Module, do_power_iteration: bool) -> Tensor:
        weight, u, v = (getattr(module, f"{self.name}_{suffix}") for suffix in ("orig", "u", "v"))
        if weight.is_complex() or torch.compiler.is_compiling():
            return super().compute_weight(module, do_power_iteration)
        count = self.n_power_iterations if do_power_iteration else 0
        return spectral.normalize(weight, u, v, count, self.eps, self.dim, v_first=True)


_HOOKS = {_WeightHook: WeightHook, _SpectralHook: SpectralHook}


@torch.no_grad()
def refresh(module: nn.Module, _: Any) -> None:
    """The hooks set the weight on each call, so a checkpoint leaves it stale. Pickles name this."""
    for hook in _own_hooks(module):
        iterates = [False] * isinstance(hook, SpectralHook)
        setattr(module, hook.name, hook.compute_weight(module, *iterates))


def patch(model: _Module) -> _Module:
    """Make the model's norms use normkit, fused with the next activation where that is safe."""
    modules = modules_of("patch", model)
    for module in modules:
        convert(module)
    converted = sum(len(_own_hooks(module)) + _is_converted_norm(module) for module in modules)
    left = [type(module).__name__ for module in modules if why_left(module)]
    message = f"normkit.torch.patch converted {converted} norms and left {len(left)}"
    if left or not converted:
        names = f" ({', '.join(sorted(set(left)))})" if left else ""
        _log.warning('%s%s. torch.compile(model, backend="normkit") reaches more.', message, names)
    else:
        _log.info("%s.", message)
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
    for hook in _private.pre_hooks(module):
        if type(hook) in _HOOKS:
            hook.__class__ = _HOOKS[type(hook)]
    if _own_hooks(module) and _REFRESHER not in vars(module):
        vars(module)[_REFRESHER] = module.register_load_state_dict_post_hook(refresh)
    if not forwards.installed(module) and (kind := forwards.kind_of(module)) is not None:
        forwards.Forward(module, kind, classes.restore).install()


def revert(module: nn.Module) -> None:
    for hook in _own_hooks(module):
        hook.__class__ = type(hook).__base__
    if handle := vars(module).pop(_REFRESHER, None):
        handle.remove()
    if forwards.remove(module):
        vars(module).pop(hand_written.RECIPES, None)


def why_left(module: nn.Module) -> str | None:
    """Why a patched model's module is not normkit's, if it seems to be a norm."""
    is_ours = any(cls.__module__.startswith("normkit.") for cls in type(module).__mro__)
    if is_ours or _is_converted_norm(module):
        return None
    if isinstance(module, norms.MODULES):
        return "the instance has a forward of its own"
    # A block may be named after the norm that it holds, or lacks: `NoLayerNormConvLayer`.
    is_block = any(_is_named(part, "norm", "conv") for part in [*module.modules()][1:])
    return "written by hand" if _is_named(module, "norm") and not is_block else None


def _is_named(module: nn.Module, *words: str) -> bool:
    return any(word in type(module).__name__.lower() for word in words)


def _is_converted_norm(module: nn.Module) -> bool:
    forward = forwards.installed(module)
    is_norm = isinstance(module, norms.MODULES)
    return forward is not None and (is_norm or forward.kind in ("norm", "hand_written"))


def _own_hooks(module: nn.Module) -> list[Any]:
    return [hook for hook in _private.pre_hooks(module) if type(hook) in _HOOKS.values()]
