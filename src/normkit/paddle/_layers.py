"""Subclasses of Paddle's layers, with the same parameters and checkpoints."""

from typing import Any

from paddle import nn

from normkit._ops import group_norm, local_response_norm
from normkit.paddle import _conventions, functional
from normkit.paddle._memory import Tensor


class GroupNorm(nn.GroupNorm):
    """`paddle.nn.GroupNorm`, with its keywords, and then `activation` in the same pass."""

    _activation: str | None = None

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        epsilon: float = 1e-5,
        *,
        activation: str | None = None,
        **keywords: Any,
    ) -> None:
        epsilon = keywords.pop("eps", epsilon)
        with _conventions.refusals("GroupNorm"):
            group_norm.check_layer(num_groups, num_channels, epsilon, activation)
        _conventions.channel_axis("GroupNorm", keywords.get("data_format", "NCHW"))
        super().__init__(num_groups, num_channels, epsilon, **keywords)
        self._activation = activation

    def forward(self, input: Tensor) -> Tensor:
        return functional._group_norm(
            input,
            self._num_groups,
            self._epsilon,
            self.weight,
            self.bias,
            self._data_format,
            activation=self._activation,
        )

    def extra_repr(self) -> str:
        return super().extra_repr() + f", activation={self._activation}" * bool(self._activation)


class LocalResponseNorm(nn.LocalResponseNorm):
    """`paddle.nn.LocalResponseNorm`."""

    def __init__(
        self,
        size: int,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 1.0,
        data_format: Any = "NCHW",
        name: str | None = None,
    ) -> None:
        with _conventions.refusals("LocalResponseNorm"):
            local_response_norm.check_window(size, alpha, beta, k)
        _conventions.channel_axis("LocalResponseNorm", data_format)
        super().__init__(size, alpha, beta, k, data_format, name)

    def forward(self, input: Tensor) -> Tensor:
        return functional.local_response_norm(
            input, self.size, self.alpha, self.beta, self.k, self.data_format
        )


# Pickles name the public path.
GroupNorm.__module__ = LocalResponseNorm.__module__ = "normkit.paddle"
