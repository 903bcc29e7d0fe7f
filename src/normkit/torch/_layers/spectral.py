"""Spectral norm iterates with PyTorch's matrix products, and then a kernel scales the weight."""

import torch
from torch import Tensor

from normkit._ops import spectral_norm
from normkit.torch import _dispatch
from normkit.torch._operators import primitives


def normalize(
    weight: Tensor, u: Tensor, v: Tensor, count: int, eps: float, dim: int, v_first: bool = False
) -> Tensor:
    """Returns the weight divided by its singular value, after `count` power iterations.

    PyTorch's hook updates `v` first, and its parametrization updates `u` first.
    """
    if count > 0:
        matrix = weight.detach().movedim(dim, 0).reshape(len(u), len(v))
        if v_first:
            iterate(matrix.T, v, u, count, eps)
        else:
            iterate(matrix, u, v, count, eps)
    # The vectors are copied, since a second forward pass may update them before this backward pass.
    arrays = {"x": weight, "u": u.clone(), "v": v.clone()}
    return _dispatch.apply(spectral_norm.SpectralNorm, arrays, {"axis": dim})


@torch.no_grad()
def iterate(matrix: Tensor, u: Tensor, v: Tensor, count: int, eps: float) -> None:
    """Updates `u` and `v` in place, so that the buffers of a replicated module stay shared."""
    new_u, new_v = spectral_norm.iterate(primitives, matrix, u, v, count, eps)
    u.copy_(new_u)
    v.copy_(new_v)
