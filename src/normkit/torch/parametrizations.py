"""As `torch.nn.utils.parametrizations`, with the same checkpoints."""

import functools
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize

from normkit._ops import checks
from normkit._ops.weight_norm import WeightNorm, axis_for_dim
from normkit.torch import _conventions, _primitives, functional

__all__ = ["weight_norm"]

_Module = TypeVar("_Module", bound=nn.Module)


class _WeightNorm(parametrizations._WeightNorm):
    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return functional.weight_norm(weight_v, weight_g, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        op = WeightNorm(None if self.dim == -1 else self.dim % weight.ndim)
        widened = weight.to(torch.promote_types(weight.dtype, torch.float32))
        norm = op.squared_norm(_primitives, widened).sqrt().to(weight.dtype)
        return norm.reshape(()) if op.axis is None else norm, weight


def weight_norm(module: _Module, name: str = "weight", dim: int | None = 0) -> _Module:
    """Train `module.<name>` as a length `g` and a direction `v`. The module's output is unchanged.

    The norm is over every axis but `dim`, or over the whole tensor for None and -1.
    """
    try:
        weight = getattr(module, name, None) if isinstance(name, str) else None
        if not isinstance(weight, Tensor):
            raise checks.Refusal("name", f"is {name!r}", f"a tensor of {type(module).__name__}")
        checks.float_array(name, _conventions.describe(name, weight))
        if axis_for_dim(dim) is not None:
            checks.axis("dim", dim, weight.ndim)
    except checks.Refusal as refusal:
        raise _conventions.error(refusal, "weight_norm") from None
    parametrize.register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module._register_load_state_dict_pre_hook(functools.partial(_rename_old_keys, name))
    return module


def _rename_old_keys(name: str, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Accept the checkpoints of `torch.nn.utils.weight_norm`."""
    old_keys = f"{prefix}{name}_g", f"{prefix}{name}_v"
    if all(key in state for key in old_keys):
        for index, key in enumerate(old_keys):
            state[f"{prefix}parametrizations.{name}.original{index}"] = state.pop(key)
