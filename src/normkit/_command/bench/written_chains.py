"""No keyword spells these chains, so normkit gets them through the back end.

They stand here as their models write them.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit._command.bench.workloads import EPS

Results = Tensor | tuple[Tensor, ...]

_RMS_GROUPS = 8
_CHANNEL_GROUPS = 32


def _snake(x: Tensor, scale: Tensor, shift: Tensor, alpha: Tensor) -> Tensor:
    h = (1 + scale) * F.instance_norm(x) + shift
    return h + (1 / alpha) * torch.sin(alpha * h) ** 2


def _global_response(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    h = F.gelu(x)
    lengths = torch.linalg.vector_norm(h, dim=(1, 2), keepdim=True)
    return weight * (h * (lengths / (lengths.mean(-1, keepdim=True) + 1e-6))) + bias + h


def _spatial(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, _CHANNEL_GROUPS, weight, bias) * scale + shift)


def _grouped_gate(x: Tensor, weight: Tensor, gate: Tensor) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    h = (x.to(wide) * F.silu(gate.to(wide))).view(len(x), _RMS_GROUPS, -1)
    h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + EPS)
    return weight * h.view(x.shape).to(x.dtype)


def _layer_scale(
    x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, residual: Tensor
) -> tuple[Tensor, Tensor]:
    total = x * scale + residual
    return F.layer_norm(total, weight.shape, weight, bias), total


FORMULAS: dict[str, Callable[..., Results]] = {
    "snake": _snake,
    "global_response": _global_response,
    "spatial": _spatial,
    "grouped_gate": _grouped_gate,
    "layer_scale": _layer_scale,
}


def as_tuple(results: Results) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)
