"""Converts the hooks that `torch.nn.utils.weight_norm` and `spectral_norm` put on a module."""

import torch
from torch import Tensor, nn
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from normkit.torch import _private, functional
from normkit.torch._layers import spectral
from normkit.torch._patching.norms import ARGUMENT_ERRORS

# Under this name a module keeps the handle by which `refresh` is removed.
_REFRESHER = "_normkit_refresher"


class WeightHook(WeightNorm):
    def compute_weight(self, module: nn.Module) -> Tensor:
        v, g = (getattr(module, f"{self.name}_{suffix}") for suffix in "vg")
        if torch.compiler.is_compiling():
            return super().compute_weight(module)
        try:
            return functional.weight_norm(v, g, self.dim)
        except ARGUMENT_ERRORS:
            return super().compute_weight(module)


class SpectralHook(SpectralNorm):
    def compute_weight(self, module: nn.Module, do_power_iteration: bool) -> Tensor:
        weight, u, v = (getattr(module, f"{self.name}_{suffix}") for suffix in ("orig", "u", "v"))
        if weight.is_complex() or torch.compiler.is_compiling():
            return super().compute_weight(module, do_power_iteration)
        count = self.n_power_iterations if do_power_iteration else 0
        return spectral.normalize(weight, u, v, count, self.eps, self.dim, v_first=True)


_OURS: dict[type, type] = {WeightNorm: WeightHook, SpectralNorm: SpectralHook}
_NATIVE = {ours: native for native, ours in _OURS.items()}


@torch.no_grad()
def refresh(module: nn.Module, _: object) -> None:
    """Computes the weights again after a checkpoint is loaded, since only a call would do so."""
    for hook in converted(module):
        if isinstance(hook, SpectralHook):
            weight = hook.compute_weight(module, do_power_iteration=False)
        else:
            weight = hook.compute_weight(module)
        setattr(module, hook.name, weight)


def convert(module: nn.Module) -> None:
    for hook in _private.pre_hooks(module):
        if type(hook) in _OURS:
            hook.__class__ = _OURS[type(hook)]
    if converted(module) and _REFRESHER not in vars(module):
        vars(module)[_REFRESHER] = module.register_load_state_dict_post_hook(refresh)


def revert(module: nn.Module) -> None:
    for hook in converted(module):
        hook.__class__ = _NATIVE[type(hook)]
    if handle := vars(module).pop(_REFRESHER, None):
        handle.remove()


def converted(module: nn.Module) -> list[WeightHook | SpectralHook]:
    """Returns those of the module's weight hooks that are normkit's."""
    hooks = _private.pre_hooks(module)
    return [hook for hook in hooks if isinstance(hook, WeightHook | SpectralHook)]
