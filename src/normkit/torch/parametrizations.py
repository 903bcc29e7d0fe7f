"""Replacements for the norms of `torch.nn.utils.parametrizations`, with the same checkpoints."""

import functools
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from normkit._docstrings import documented
from normkit._ops import checks
from normkit._ops.spectral_norm import check_iteration
from normkit._ops.weight_norm import WeightNorm, axis_for_dim
from normkit.torch import _private, functional
from normkit.torch._layers import spectral
from normkit.torch._operators import arguments, primitives

__all__ = ["spectral_norm", "weight_norm"]

_Module = TypeVar("_Module", bound=nn.Module)


class _WeightNorm(_private.WeightNorm):
    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return functional.weight_norm(weight_v, weight_g, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        op = WeightNorm(None if self.dim == -1 else self.dim % weight.ndim)
        widened = weight.to(torch.promote_types(weight.dtype, torch.float32))
        norm = op.norm(primitives, widened).to(weight.dtype)
        return norm.reshape(()) if op.axis is None else norm, weight


class _SpectralNorm(_private.SpectralNorm):
    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1 or weight.is_complex():
            return _private.SpectralNorm.forward(self, weight)
        count = self.n_power_iterations if self.training else 0
        return spectral.normalize(weight, self._u, self._v, count, self.eps, self.dim)

    def _power_method(self, weight_mat: Tensor, n_power_iterations: int) -> None:
        spectral.iterate(weight_mat, self._u, self._v, n_power_iterations, self.eps)


@documented("weight_norm", returns="The result is `module` itself.")
def weight_norm(module: _Module, name: str = "weight", dim: int | None = 0) -> _Module:
    """Makes a module train its weight as a length `g` and a direction `v`, with the same output.

    As in PyTorch, `dim=-1` means None, and the keys of `g` and `v` are `original0` and `original1`.

    >>> weight_norm(torch.nn.Linear(4, 3)).parametrizations.weight.original0.shape
    torch.Size([3, 1])
    """
    with arguments.argument_errors("weight_norm"):
        weight = _weight(module, name)
        if axis_for_dim(dim) is not None:
            checks.axis("dim", dim, weight.ndim)
    parametrize.register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module.register_load_state_dict_pre_hook(functools.partial(_rename, _WEIGHT_NORM_KEYS, name))
    return module


@documented("spectral_norm", returns="The result is `module` itself.")
def spectral_norm(
    module: _Module,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> _Module:
    """Makes a module divide its weight by an estimate of the largest singular value.

    The estimate starts with 15 iterations, and moves on only in training mode. `dim=None` is 1 for
    a transposed convolution, and otherwise 0.

    >>> layer = spectral_norm(torch.nn.Linear(4, 3))
    """
    with arguments.argument_errors("spectral_norm"):
        weight = _weight(module, name)
        is_transposed = isinstance(module, _private.ConvTranspose)
        if dim is None:
            dim = 1 if is_transposed else 0
        dim = checks.axis("dim", dim, weight.ndim)
        check_iteration(n_power_iterations, eps, fewest=1)
    parametrization = _SpectralNorm(weight, n_power_iterations, dim, eps)
    parametrize.register_parametrization(module, name, parametrization)
    module.register_load_state_dict_pre_hook(functools.partial(_rename, _SPECTRAL_NORM_KEYS, name))
    return module


def _weight(module: nn.Module, name: str) -> Tensor:
    weight = getattr(module, name, None) if isinstance(name, str) else None
    if not isinstance(weight, Tensor):
        raise checks.ArgumentError("name", f"is {name!r}", f"a tensor of {type(module).__name__}")
    checks.float_array(name, arguments.describe(name, weight))
    return weight


# These map the keys' suffixes in checkpoints of PyTorch's older hooks to the parametrizations'.
_WEIGHT_NORM_KEYS = {"g": "original0", "v": "original1"}
_SPECTRAL_NORM_KEYS = {"orig": "original", "u": "0._u", "v": "0._v"}


def _rename(
    suffixes: dict[str, str],
    name: str,
    module: nn.Module | None,
    state: dict[str, Tensor],
    prefix: str,
    *_: object,
) -> None:
    """Renames keys before `load_state_dict`, so that checkpoints of PyTorch's hooks load too."""
    if all(f"{prefix}{name}_{old}" in state for old in suffixes):
        for old, new in suffixes.items():
            state[f"{prefix}parametrizations.{name}.{new}"] = state.pop(f"{prefix}{name}_{old}")
