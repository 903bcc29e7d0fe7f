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
            with paddle.no_grad(), paddle.amp.auto_cast(False):
                # Paddle updates v first.
                transposed, count = self.reshape_weight_to_matrix(weight).T, self.n_power_iterations
                found = spectral_norm.iterate(_primitives, transposed, v, u, count, self.eps)
                paddle.assign(found[0], v)
                paddle.assign(found[1], u)
        return scale(weight, u, v, self.dim)


def scale(weight: Tensor, u: Tensor, v: Tensor, dim: int) -> Tensor:
    # Copies, since a second forward pass may update the vectors before this one's backward.
    tensors = weight, u.detach().clone(), v.detach().clone()
    return _bridge.apply(spectral_norm.SpectralNorm, tensors, dim)
