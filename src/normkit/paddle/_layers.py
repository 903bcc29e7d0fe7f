"""Subclasses of Paddle's layers, with the same parameters and checkpoints."""

from typing import Any

import paddle
from paddle import nn
from paddle.base.dygraph_utils import _append_activation_in_dygraph
from paddle.pir_utils import append_activation_in_pir

from normkit._core.activations import ACTIVATIONS, OFFERED, Choice
from normkit._ops import batch_norm, checks, group_norm, layer_norm, local_response_norm
from normkit.paddle import _conventions, _spectral, functional
from normkit.paddle._memory import Tensor


class TakesActivation(nn.Layer):
    _activation: Choice = None

    def forward(self, input: Tensor, **extras: Any) -> Tensor:
        """`extras` are the function's other keywords."""
        return self._normalize(input, self._own_activation(), **extras)

    def _own_activation(self) -> Any:
        return self._activation

    def extra_repr(self) -> str:
        return super().extra_repr() + f", activation={self._activation}" * bool(self._activation)


class GroupNorm(TakesActivation, nn.GroupNorm):
    """`paddle.nn.GroupNorm`, with its keywords, and then `activation` in the same pass."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        epsilon: float = 1e-5,
        *,
        activation: Choice = None,
        **keywords: Any,
    ) -> None:
        epsilon = keywords.pop("eps", epsilon)
        with _conventions.refusals("GroupNorm"):
            group_norm.check_layer(num_groups, num_channels, epsilon, activation)
        _conventions.channel_axis("GroupNorm", keywords.get("data_format", "NCHW"))
        super().__init__(num_groups, num_channels, epsilon, **keywords)
        self._activation = activation

    def _normalize(self, input: Tensor, activation: Choice, **extras: Any) -> Tensor:
        return functional._group_norm(
            input,
            self._num_groups,
            self._epsilon,
            self.weight,
            self.bias,
            self._data_format,
            activation=activation,
            **extras,
        )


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

    def forward(self, input: Tensor, **extras: Any) -> Tensor:
        arguments = self._normalized_shape, self.weight, self.bias, self._epsilon
        return functional.layer_norm(input, *arguments, channel_axis=self._channel_axis, **extras)


class _PerChannel(TakesActivation):
    """Takes the arguments of Paddle's layer, and `activation`."""

    def __init__(
        self, num_features: int, *arguments: Any, activation: Choice = None, **keywords: Any
    ) -> None:
        name = type(self).__name__
        with _conventions.refusals(name):
            checks.integer("num_features", num_features, minimum=0)
            super().__init__(num_features, *arguments, **keywords)  # type: ignore[arg-type]
            batch_norm.check_layer(num_features, self._epsilon, self._momentum, activation)
        _conventions.channel_axis(name, self._data_format)
        self._activation = activation


class _InstanceNorm(_PerChannel):
    def _normalize(self, input: Tensor, activation: Choice, **extras: Any) -> Tensor:
        self._check_input_dim(input)
        return functional.instance_norm(
            input,
            weight=self.scale,
            bias=self.bias,
            eps=self._epsilon,
            data_format=self._data_format,
            activation=activation,
            **extras,
        )


class _BatchNorm(_PerChannel):
    def _normalize(self, input: Tensor, activation: Choice, **extras: Any) -> Tensor:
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
            activation=activation,
            **extras,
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


class BatchNorm(TakesActivation, nn.BatchNorm):
    """The older `paddle.nn.BatchNorm`. An `act` that a kernel has runs in the same pass."""

    def _own_activation(self) -> Any:
        return _ACTS.get(self._act, self._act)  # type: ignore[arg-type]

    def _normalize(self, input: Tensor, activation: Any, **extras: Any) -> Tensor:
        is_fused = self._act is None or self._act in _ACTS
        training = (self.training or self._trainable_statistics) and not self._use_global_stats
        arrays = input, self._mean, self._variance, self.weight, self.bias
        settings = bool(training), self._momentum, self._epsilon, self._data_layout
        y = functional.batch_norm(
            *arrays, *settings, activation=activation if is_fused else None, **extras
        )
        if is_fused:
            return y
        if paddle.in_dynamic_mode():
            return _append_activation_in_dygraph(y, self._act)
        return append_activation_in_pir(y, self._act)


class SpectralNorm(nn.SpectralNorm):
    """`paddle.nn.SpectralNorm`, which starts each call from the same vectors."""

    def forward(self, x: Tensor) -> Tensor:
        vectors = self.weight_u, self.weight_v
        u, v = _spectral.iterate(x, *vectors, self._dim, self._power_iters, self._eps)
        return _spectral.scale(x, u, v, self._dim)


# The older layer's names for what kernels compute.
_ACTS = {name: name for name in OFFERED if not ACTIVATIONS[name].parameter}
_ACTS |= {"swish": "silu", "hard_swish": "hardswish"}
REPLACEMENTS = {
    layer.__bases__[-1]: layer
    for layer in (
        *(GroupNorm, LocalResponseNorm, LayerNorm, BatchNorm, SpectralNorm),
        *(InstanceNorm1D, InstanceNorm2D, InstanceNorm3D, BatchNorm1D, BatchNorm2D, BatchNorm3D),
    )
}
for _layer in REPLACEMENTS.values():
    _layer.__module__ = "normkit.paddle"  # Pickles name the public path.
