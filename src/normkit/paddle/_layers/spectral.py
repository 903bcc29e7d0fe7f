"""Spectral norm iterates with Paddle's matrix products, and then a kernel scales the weight."""

import paddle
from paddle import Tensor, nn
from paddle.base.dygraph.base import in_to_static_mode
from paddle.nn.utils.spectral_norm_hook import SpectralNorm

from normkit._ops import spectral_norm
from normkit.paddle import _dispatch
from normkit.paddle._graph import rewriting
from normkit.paddle._kernels.tracer import opaque
from normkit.paddle._operators import primitives


class SpectralHook(SpectralNorm):
    """A hook that computes a layer's weight before each call, as Paddle's does, with a kernel."""

    def __call__(self, layer: nn.Layer, inputs: object) -> None:
        weight = self.compute_weight(layer, do_power_iteration=layer.training)
        if not in_to_static_mode():
            setattr(layer, self.name, weight)
            return
        # `setattr` would copy the weight into the last eager one, whose history each backward pass
        # would then follow. A saved program would drop the copy, and keep that stale weight.
        layer._buffers[self.name].detach_()
        vars(layer)[self.name] = weight
        rewriting.after_tracing.append(lambda: vars(layer).pop(self.name, None))

    def compute_weight(self, layer: nn.Layer, do_power_iteration: bool) -> Tensor:
        weight = getattr(layer, f"{self.name}_orig")
        u = getattr(layer, f"{self.name}_u")
        v = getattr(layer, f"{self.name}_v")
        if do_power_iteration:
            return _update_and_scale(weight, u, v, self.dim, self.n_power_iterations, self.eps)
        return scale(weight, u, v, self.dim)


class PatchedSpectralHook(SpectralHook):
    """A hook that `patch` has converted. `unpatch` leaves those of `utils.spectral_norm` alone."""


@opaque
def _update_and_scale(
    weight: Tensor, u: Tensor, v: Tensor, dim: int, count: int, eps: float
) -> Tensor:
    new_u, new_v = iterate(weight, u, v, dim, count, eps)
    primitives.assign(u, new_u)
    primitives.assign(v, new_v)
    return scale(weight, new_u, new_v, dim)


@opaque
def iterate(
    weight: Tensor, u: Tensor, v: Tensor, dim: int, count: int, eps: float
) -> tuple[Tensor, Tensor]:
    """Returns `u` and `v` after `count` power iterations, which update `v` first as in Paddle."""
    with paddle.no_grad(), paddle.amp.auto_cast(False):
        transposed = paddle.moveaxis(weight, dim, 0).reshape([u.shape[0], -1]).T
        v, u = spectral_norm.iterate(primitives, transposed, v, u, count, eps)
    return u, v


@opaque
def scale(weight: Tensor, u: Tensor, v: Tensor, dim: int) -> Tensor:
    """Returns `weight / sigma`, where sigma = u · weight v."""
    # The vectors are copied, since a second forward pass may update them before this backward pass.
    arrays = {"x": weight, "u": u.detach().clone(), "v": v.detach().clone()}
    return _dispatch.apply(spectral_norm.SpectralNorm, arrays, {"axis": dim})
