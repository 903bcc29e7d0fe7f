"""Spectral norm: power iteration with PyTorch's matrix products, then the scaling kernel."""

import torch
from torch import Tensor

from normkit._ops import spectral_norm
from normkit.torch import _dispatch
from normkit.torch._operators import primitives


def normalize(
    weight: Tensor, u: Tensor, v: Tensor, count: int, eps: float, dim: int, v_first: bool = False
) -> Tensor:
    """After `count` power iterations. PyTorch's hook updates v first, and its parametrization u."""
    if count > 0:
        matrix = weight.detach().movedim(dim, 0).reshape(len(u), len(v))
        if v_first:
            iterate(matrix.T, v, u, count, eps)
        else:
            iterate(matrix, u, v, count, eps)
    # Copies, since a second forward pass may update the vectors before this one's backward.
    arrays = {"x": weight, "u": u.clone(), "v": v.clone()}
    return _dispatch.apply(spectral_norm.SpectralNorm, arrays, {"axis": dim})


@torch.no_grad()
def iterate(matrix: Tensor, u: Tensor, v: Tensor, count: int, eps: float) -> None:
    """In place, so that the buffers of a replicated module stay shared."""
    new_u, new_v = spectral_norm.iterate(primitives, matrix, u, v, count, eps)
    u.copy_(new_u)
    v.copy_(new_v)
