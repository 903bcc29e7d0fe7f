"""Subclasses of Paddle's layers, with the same parameters and checkpoints."""

from typing import Any

from paddle import nn

from normkit._ops import batch_norm, checks, group_norm, layer_norm, local_response_norm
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

    def forward(self, input: Tensor, **extras: Any) -> Tensor:
        """`extras` are `lengths` and `modulation`."""
        return functional._group_norm(
            input,
            self._num_groups,
            self._epsilon,
            self.weight,
            self.bias,
            self._data_format,
            activation=self._activation,
            **extras,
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


class LayerNorm(nn.LayerNorm):
    """`paddle.nn.LayerNorm`. With `channel_axis`, over that axis and not the last."""

    _channel_axis: int | None = None

    def __init__(
        self,
        normalized_shape: Any,
        epsilon: float = 1e-5,
        *,
        channel_axis: int | None = None,
        **keywords: Any,
    ) -> None:
        epsilon = keywords.pop("eps", epsilon)
        with _conventions.refusals("LayerNorm"):
            shape = layer_norm.check_layer(normalized_shape, epsilon, channel_axis)
        super().__init__(shape, epsilon, **keywords)
        self._channel_axis = channel_axis

    def forward(self, input: Tensor) -> Tensor:
        arguments = self._normalized_shape, self.weight, self.bias, self._epsilon
        return functional.layer_norm(input, *arguments, channel_axis=self._channel_axis)


class _PerChannel(nn.Layer):
    """Takes the arguments of Paddle's layer, and `activation`."""

    _activation: str | None = None

    def __init__(
        self, num_features: int, *arguments: Any, activation: str | None = None, **keywords: Any
    ) -> None:
        name = type(self).__name__
        with _conventions.refusals(name):
            checks.integer("num_features", num_features, minimum=0)
            super().__init__(num_features, *arguments, **keywords)  # type: ignore[arg-type]
            batch_norm.check_layer(num_features, self._epsilon, self._momentum, activation)
        _conventions.channel_axis(name, self._data_format)
        self._activation = activation

    def extra_repr(self) -> str:
        return super().extra_repr() + f", activation={self._activation}" * bool(self._activation)


class _InstanceNorm(_PerChannel):
    def forward(self, input: Tensor, *, lengths: Tensor = None) -> Tensor:
        self._check_input_dim(input)
        return functional.instance_norm(
            input,
            weight=self.scale,
            bias=self.bias,
            eps=self._epsilon,
            data_format=self._data_format,
            activation=self._activation,
            lengths=lengths,
        )


class _BatchNorm(_PerChannel):
    def forward(self, input: Tensor) -> Tensor:
        self._check_data_format(self._data_format)
        self._check_input_dim(input)
        return functional.batch_norm(
            input,
            self._mean,
            self._variance,
            self.weight,
            self.bias,
            self.training,
            self._momentum,
            self._epsilon,
            self._data_format,
            self._use_global_stats,
            activation=self._activation,
        )


class InstanceNorm1D(_InstanceNorm, nn.InstanceNorm1D):
    """`paddle.nn.InstanceNorm1D`, and then `activation` in the same pass."""


class InstanceNorm2D(_InstanceNorm, nn.InstanceNorm2D):
    """`paddle.nn.InstanceNorm2D`, and then `activation` in the same pass."""


class InstanceNorm3D(_InstanceNorm, nn.InstanceNorm3D):
    """`paddle.nn.InstanceNorm3D`, and then `activation` in the same pass."""


class BatchNorm1D(_BatchNorm, nn.BatchNorm1D):
    """`paddle.nn.BatchNorm1D`, and then `activation` in the same pass."""


class BatchNorm2D(_BatchNorm, nn.BatchNorm2D):
    """`paddle.nn.BatchNorm2D`, and then `activation` in the same pass."""


class BatchNorm3D(_BatchNorm, nn.BatchNorm3D):
    """`paddle.nn.BatchNorm3D`, and then `activation` in the same pass."""


REPLACEMENTS = {
    layer.__bases__[-1]: layer
    for layer in (
        *(GroupNorm, LocalResponseNorm, LayerNorm),
        *(InstanceNorm1D, InstanceNorm2D, InstanceNorm3D, BatchNorm1D, BatchNorm2D, BatchNorm3D),
    )
}
for _layer in REPLACEMENTS.values():
    _layer.__module__ = "normkit.paddle"  # Pickles name the public path.
