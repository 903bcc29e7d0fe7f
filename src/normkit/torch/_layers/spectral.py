"""Spectral norm: power iteration with PyTorch's matrix products, then the scaling kernel."""

import torch
from torch import Tensor

from normkit._ops import spectral_norm
from normkit.torch import _dispatch
from normkit.torch._operators import primitives


def normalize(
    weight: Tensor, u: Tensor, v: Tensor, count: int, eps: float, dim: int, v_first: bool = False
) -> Tensor:
    if count:
        matrix = weight.detach().movedim(dim, 0).reshape(len(u), len(v))
        iterate(*((matrix.T, v, u) if v_first else (matrix, u, v)), count, eps)
    # Copies, since a second forward pass may update the vectors before this one's backward.
    arrays = {"x": weight, "u": u.clone(), "v": v.clone()}
    y: Tensor = _dispatch.apply(spectral_norm.SpectralNorm, arrays, (dim,))
    return y


@torch.no_grad()
def iterate(matrix: Tensor, u: Tensor, v: Tensor, count: int, eps: float) -> None:
    """In place, so that the buffers of a replicated module stay shared."""
    found = spectral_norm.iterate(primitives, matrix, u, v, count, eps)
    u.copy_(found[0])
    v.copy_(found[1])
