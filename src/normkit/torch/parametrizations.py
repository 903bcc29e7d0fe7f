"""As `torch.nn.utils.parametrizations`, with the same checkpoints."""

import functools
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize

from normkit._ops import checks
from normkit._ops.spectral_norm import check_iteration
from normkit._ops.weight_norm import WeightNorm, axis_for_dim
from normkit.torch import _conventions, _primitives, _spectral, functional

__all__ = ["spectral_norm", "weight_norm"]

_Module = TypeVar("_Module", bound=nn.Module)


class _WeightNorm(parametrizations._WeightNorm):
    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return functional.weight_norm(weight_v, weight_g, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        op = WeightNorm(None if self.dim == -1 else self.dim % weight.ndim)
        widened = weight.to(torch.promote_types(weight.dtype, torch.float32))
        norm = op.squared_norm(_primitives, widened).sqrt().to(weight.dtype)
        return norm.reshape(()) if op.axis is None else norm, weight


class _SpectralNorm(parametrizations._SpectralNorm):
    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1 or weight.is_complex():
            return parametrizations._SpectralNorm.forward(self, weight)
        count = self.n_power_iterations if self.training else 0
        return _spectral.normalize(weight, self._u, self._v, count, self.eps, self.dim)

    def _power_method(self, weight_mat: Tensor, n_power_iterations: int) -> None:
        _spectral.iterate(weight_mat, self._u, self._v, n_power_iterations, self.eps)


def weight_norm(module: _Module, name: str = "weight", dim: int | None = 0) -> _Module:
    """Train `module.<name>` as a length `g` and a direction `v`. The module's output is unchanged.

    The norm is over every axis but `dim`, or over the whole tensor for None and -1.
    """
    with _conventions.refusals("weight_norm"):
        weight = _weight(module, name)
        if axis_for_dim(dim) is not None:
            checks.axis("dim", dim, weight.ndim)
    parametrize.register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module._register_load_state_dict_pre_hook(functools.partial(_rename_old_keys, name))
    return module


def spectral_norm(
    module: _Module,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> _Module:
    """Divide `module.<name>` by its largest singular value, estimated by power iteration.

    `dim` is the axis of the matrix's rows: by default 1 for a transposed convolution, else 0.
    """
    with _conventions.refusals("spectral_norm"):
        weight = _weight(module, name)
        is_transposed = isinstance(module, nn.modules.conv._ConvTransposeNd)
        dim = checks.axis("dim", int(is_transposed) if dim is None else dim, weight.ndim)
        check_iteration(n_power_iterations, eps, fewest=1)
    parametrization = _SpectralNorm(weight, n_power_iterations, dim, eps)
    parametrize.register_parametrization(module, name, parametrization)
    module._register_load_state_dict_pre_hook(functools.partial(_rename_old_spectral_keys, name))
    return module


def _weight(module: nn.Module, name: Any) -> Tensor:
    weight = getattr(module, name, None) if isinstance(name, str) else None
    if not isinstance(weight, Tensor):
        raise checks.Refusal("name", f"is {name!r}", f"a tensor of {type(module).__name__}")
    checks.float_array(name, _conventions.describe(name, weight))
    return weight


def _rename_old_keys(name: str, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Accept the checkpoints of `torch.nn.utils.weight_norm`."""
    _rename(state, prefix, name, {"g": "original0", "v": "original1"})


def _rename_old_spectral_keys(name: str, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _rename(state, prefix, name, {"orig": "original", "u": "0._u", "v": "0._v"})


def _rename(state: dict[str, Any], prefix: str, name: str, suffixes: dict[str, str]) -> None:
    if all(f"{prefix}{name}_{old}" in state for old in suffixes):
        for old, new in suffixes.items():
            state[f"{prefix}parametrizations.{name}.{new}"] = state.pop(f"{prefix}{name}_{old}")
