"""Subclasses of PyTorch's modules, with the same parameters and checkpoints."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from normkit._core.activations import Choice
from normkit._ops import batch_norm, group_norm, layer_norm, local_response_norm
from normkit.torch import _private
from normkit.torch._layers import forwards
from normkit.torch._operators.arguments import refusals


def _extra(module: nn.Module, name: str) -> str:
    value = getattr(module, name)
    return "" if value is None else f", {name}={value!r}"


class GroupNorm(nn.GroupNorm):
    """`torch.nn.GroupNorm`, and then `activation` in the same pass."""

    activation: Choice = None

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
        activation: Choice = None,
    ) -> None:
        with refusals("GroupNorm"):
            group_norm.check_layer(num_groups, num_channels, eps, activation)
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        self.activation = activation

    def forward(self, input: Tensor, **extras: Any) -> Tensor:
        """`extras` are the other keywords of `functional.group_norm`."""
        return forwards.group_norm(self, input, self.activation, **extras)

    def extra_repr(self) -> str:
        return super().extra_repr() + _extra(self, "activation")


class LocalResponseNorm(nn.LocalResponseNorm):
    """`torch.nn.LocalResponseNorm`."""

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        with refusals("LocalResponseNorm"):
            local_response_norm.check_window(size, alpha, beta, k)
        super().__init__(size, alpha, beta, k)

    def forward(self, input: Tensor) -> Tensor:
        return forwards.local_response_norm(self, input)


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`. With `channel_axis`, over that axis and not the last."""

    channel_axis: int | None = None

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        channel_axis: int | None = None,
    ) -> None:
        with refusals("LayerNorm"):
            shape = layer_norm.check_layer(normalized_shape, eps, channel_axis)
        super().__init__(list(shape), eps, elementwise_affine, bias, device, dtype)
        self.channel_axis = channel_axis

    def forward(self, input: Tensor, **extras: Any) -> Tensor:
        """`extras` are the other keywords of `functional.layer_norm`."""
        return forwards.layer_norm(self, input, self.channel_axis, **extras)

    def extra_repr(self) -> str:
        return super().extra_repr() + _extra(self, "channel_axis")


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm`. With `channel_axis`, over that axis and not the last."""

    channel_axis: int | None = None

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        channel_axis: int | None = None,
    ) -> None:
        with refusals("RMSNorm"):
            shape = layer_norm.check_layer(
                normalized_shape, 0 if eps is None else eps, channel_axis
            )
        super().__init__(list(shape), eps, elementwise_affine, device, dtype)
        self.channel_axis = channel_axis

    def forward(self, x: Tensor, **extras: Any) -> Tensor:
        """`extras` are the other keywords of `functional.rms_norm`."""
        return forwards.rms_norm(self, x, self.channel_axis, **extras)

    def extra_repr(self) -> str:
        return super().extra_repr() + _extra(self, "channel_axis")


class _WithRunningStatistics(_private.BatchNorm.__base__):
    activation: Choice = None

    def _build(self, arguments: tuple[Any, ...], bias: bool, activation: Choice) -> None:
        """Check the arguments, and pass them on to PyTorch's class."""
        with refusals(type(self).__name__):
            batch_norm.check_layer(*arguments[:3], activation)  # type: ignore[call-arg]
        super().__init__(*arguments)
        if not bias:
            self.register_parameter("bias", None)
        self.activation = activation

    def extra_repr(self) -> str:
        return str(super().extra_repr()) + _extra(self, "activation")


class _BatchNorm(_WithRunningStatistics):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        activation: Choice = None,
    ) -> None:
        arguments = num_features, eps, momentum, affine, track_running_stats, device, dtype
        self._build(arguments, bias, activation)

    def forward(self, input: Tensor, **extras: Any) -> Tensor:
        """`extras` are the other keywords of `functional.batch_norm`."""
        return forwards.batch_norm(self, input, self.activation, **extras)


class _InstanceNorm(_WithRunningStatistics):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        activation: Choice = None,
    ) -> None:
        arguments = num_features, eps, momentum, affine, track_running_stats, device, dtype
        self._build(arguments, bias, activation)

    def forward(self, input: Tensor, **extras: Any) -> Tensor:
        """`extras` are the other keywords of `functional.instance_norm`."""
        return forwards.instance_norm(self, input, self.activation, **extras)


class BatchNorm1d(_BatchNorm, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, and then `activation` in the same pass."""


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, and then `activation` in the same pass."""


class BatchNorm3d(_BatchNorm, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, and then `activation` in the same pass."""


class InstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`, and then `activation` in the same pass. It takes `lengths`."""


class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`, and then `activation` in the same pass."""


class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`, and then `activation` in the same pass."""


class SyncBatchNorm(_BatchNorm, _private.BatchNorm):
    """`torch.nn.SyncBatchNorm`, on the CPU too, and then `activation` in the same pass.

    It is no subclass of that, because DistributedDataParallel refuses those on the CPU.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        activation: Choice = None,
    ) -> None:
        arguments = num_features, eps, momentum, affine, track_running_stats, device, dtype
        self._build(arguments, bias, activation)
        self.process_group = process_group

    _check_input_dim = _private.check_sync_input

    def forward(self, input: Tensor, **extras: Any) -> Tensor:
        return forwards.sync_batch_norm(self, input, self.activation, **extras)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Replace every batch norm in `module`, keeping its parameters and buffers."""
        if not isinstance(module, _private.BatchNorm):
            for name, child in module.named_children():
                module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
            return module
        settings = module.eps, module.momentum, module.affine, module.track_running_stats
        activation = module.activation if isinstance(module, _BatchNorm) else None
        converted = cls(module.num_features, *settings, process_group, activation=activation)
        for name in "weight", "bias", "running_mean", "running_var", "num_batches_tracked":
            setattr(converted, name, getattr(module, name))
        if hasattr(module, "qconfig"):
            converted.qconfig = module.qconfig
        return converted.train(module.training)
