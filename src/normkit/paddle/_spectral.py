"""Spectral norm: power iteration with Paddle's matrix products, then the scaling kernel."""

import paddle
from paddle import nn
from paddle.nn.utils.spectral_norm_hook import SpectralNorm

from normkit._ops import spectral_norm
from normkit.paddle import _bridge, _primitives
from normkit.paddle._memory import Tensor


class SpectralHook(SpectralNorm):
    def compute_weight(self, layer: nn.Layer, do_power_iteration: bool) -> Tensor:
        weight, u, v = (getattr(layer, f"{self.name}_{suffix}") for suffix in ("orig", "u", "v"))
        if do_power_iteration:
            found = iterate(weight, u, v, self.dim, self.n_power_iterations, self.eps)
            for vector, value in zip((u, v), found, strict=True):
                _primitives.assign(vector, value)
        return scale(weight, u, v, self.dim)


def iterate(
    weight: Tensor, u: Tensor, v: Tensor, dim: int, count: int, eps: float
) -> tuple[Tensor, Tensor]:
    """Paddle updates v first."""
    with paddle.no_grad(), paddle.amp.auto_cast(False):
        transposed = paddle.moveaxis(weight, dim, 0).reshape([u.shape[0], -1]).T
        v, u = spectral_norm.iterate(_primitives, transposed, v, u, count, eps)
    return u, v


def scale(weight: Tensor, u: Tensor, v: Tensor, dim: int) -> Tensor:
    # Copies, since a second forward pass may update the vectors before this one's backward.
    arrays = {"x": weight, "u": u.detach().clone(), "v": v.detach().clone()}
    return _bridge.apply(spectral_norm.SpectralNorm, arrays, (dim,))
