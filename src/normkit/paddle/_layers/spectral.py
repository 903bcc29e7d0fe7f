"""Spectral norm: power iteration with Paddle's matrix products, then the scaling kernel."""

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
    """Paddle's hook, which computes a layer's weight before each call, with normkit's kernel."""

    def __call__(self, layer: nn.Layer, inputs: object) -> None:
        weight = self.compute_weight(layer, do_power_iteration=layer.training)
        if not in_to_static_mode():
            setattr(layer, self.name, weight)
            return
        # Paddle would copy it into the last eager weight, whose history it would then follow in
        # each backward pass. A saved program would drop the copy, and keep that stale weight.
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
    """One that `patch` has converted. `unpatch` leaves those of `utils.spectral_norm` alone."""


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
    """The next `u` and `v`. Paddle updates `v` first."""
    with paddle.no_grad(), paddle.amp.auto_cast(False):
        transposed = paddle.moveaxis(weight, dim, 0).reshape([u.shape[0], -1]).T
        v, u = spectral_norm.iterate(primitives, transposed, v, u, count, eps)
    return u, v


@opaque
def scale(weight: Tensor, u: Tensor, v: Tensor, dim: int) -> Tensor:
    """`weight / sigma`, where sigma = u · weight v."""
    # Copies, since a second forward pass may update the vectors before this one's backward.
    arrays = {"x": weight, "u": u.detach().clone(), "v": v.detach().clone()}
    return _dispatch.apply(spectral_norm.SpectralNorm, arrays, {"axis": dim})
