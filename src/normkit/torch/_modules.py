"""Subclasses of PyTorch's modules, with the same parameters and checkpoints."""

from typing import Any

from torch import Tensor, nn

from normkit._ops import group_norm, local_response_norm
from normkit._ops.checks import Refusal
from normkit.torch import _conventions, functional


class GroupNorm(nn.GroupNorm):
    """`torch.nn.GroupNorm`, and then `activation` in the same pass."""

    __module__ = "normkit.torch"  # Pickles name the public path.
    activation: str | None = None

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        activation: str | None = None,
    ) -> None:
        try:
            group_norm.check_layer(num_groups, num_channels, eps, activation)
        except Refusal as refusal:
            raise _conventions.error(refusal, "GroupNorm") from None
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        return functional.group_norm(
            input, self.num_groups, self.weight, self.bias, self.eps, activation=self.activation
        )

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self.activation!r}" * bool(self.activation))


class LocalResponseNorm(nn.LocalResponseNorm):
    """`torch.nn.LocalResponseNorm`."""

    __module__ = "normkit.torch"

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        try:
            local_response_norm.check_window(size, alpha, beta, k)
        except Refusal as refusal:
            raise _conventions.error(refusal, "LocalResponseNorm") from None
        super().__init__(size, alpha, beta, k)

    def forward(self, input: Tensor) -> Tensor:
        return functional.local_response_norm(input, self.size, self.alpha, self.beta, self.k)
