"""Subclasses of PyTorch's modules, with the same parameters and checkpoints."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.types import Device

from normkit._core.activations import Choice
from normkit._docstrings import documented
from normkit._ops import batch_norm, group_norm, layer_norm, local_response_norm
from normkit._ops.parts import GroupStatistics
from normkit.torch import _private, functional
from normkit.torch._layers import forwards
from normkit.torch._layers.guard import GuardsEps, eps_of
from normkit.torch._operators.aliases import Lengths, Modulation, ProcessGroup
from normkit.torch._operators.arguments import argument_errors


class _TakesActivation(GuardsEps):
    activation: Choice = None

    def _extra_option(self) -> str | None:
        return None if self.activation is None else f"activation={self.activation!r}"

    def extra_repr(self) -> str:
        option = "" if self.activation is None else f", activation={self.activation!r}"
        return super().extra_repr() + option


class _TakesChannelAxis(GuardsEps):
    channel_axis: int | None = None

    def _extra_option(self) -> str | None:
        return None if self.channel_axis in (None, -1) else f"channel_axis={self.channel_axis}"

    def extra_repr(self) -> str:
        option = "" if self.channel_axis is None else f", channel_axis={self.channel_axis}"
        return super().extra_repr() + option


@documented("group_norm")
class GroupNorm(_TakesActivation, nn.GroupNorm):
    """A `torch.nn.GroupNorm`, which standardizes each sample's groups of channels.

    >>> y = GroupNorm(3, 6, activation="silu")(torch.randn(2, 6, 5), offset=torch.randn(2, 6))
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: Choice = None,
    ) -> None:
        with argument_errors("GroupNorm"):
            group_norm.check_layer(num_groups, num_channels, eps, activation)
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        self.activation = activation

    def forward(
        self,
        input: Tensor,
        *,
        lengths: Lengths | None = None,
        modulation: Modulation | None = None,
        process_group: ProcessGroup | None = None,
        statistics: GroupStatistics[Tensor] | None = None,
        offset: Tensor | None = None,
        shortcut: Tensor | None = None,
        inplace: bool = False,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        return functional.group_norm(
            input,
            self.num_groups,
            self.weight,
            self.bias,
            self.norm_eps,
            activation=self.activation,
            lengths=lengths,
            modulation=modulation,
            process_group=process_group,
            statistics=statistics,
            offset=offset,
            shortcut=shortcut,
            inplace=inplace,
            out_dtype=out_dtype,
        )


@documented("local_response_norm")
class LocalResponseNorm(nn.LocalResponseNorm):
    """A `torch.nn.LocalResponseNorm`, which damps each value by the squares in nearby channels.

    >>> y = LocalResponseNorm(3)(torch.randn(2, 6, 5))
    """

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        with argument_errors("LocalResponseNorm"):
            local_response_norm.check_window(size, alpha, beta, k)
        super().__init__(size, alpha, beta, k)

    def forward(self, input: Tensor) -> Tensor:
        return forwards.local_response_norm(self, input)


@documented("layer_norm")
class LayerNorm(_TakesChannelAxis, nn.LayerNorm):
    """A `torch.nn.LayerNorm`, which standardizes over the last axes, or over `channel_axis`.

    >>> y = LayerNorm(6, channel_axis=1)(torch.randn(2, 6, 5, 5))
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        channel_axis: int | None = None,
    ) -> None:
        with argument_errors("LayerNorm"):
            shape = layer_norm.check_layer(normalized_shape, eps, channel_axis)
        super().__init__(list(shape), eps, elementwise_affine, bias, device, dtype)
        self.channel_axis = channel_axis

    def forward(
        self,
        input: Tensor,
        *,
        activation: Choice = None,
        modulation: Modulation | None = None,
        gate: Tensor | None = None,
        gate_first: bool = False,
        inplace: bool = False,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        return functional.layer_norm(
            input,
            self.normalized_shape,
            self.weight,
            self.bias,
            self.norm_eps,
            channel_axis=self.channel_axis,
            activation=activation,
            modulation=modulation,
            gate=gate,
            gate_first=gate_first,
            inplace=inplace,
            out_dtype=out_dtype,
        )


@documented("rms_norm")
class RMSNorm(_TakesChannelAxis, nn.RMSNorm):  # type: ignore[misc]  # RMS norm's eps may be None.
    """A `torch.nn.RMSNorm`, which divides by the root mean square over the last axes.

    >>> y = RMSNorm(8)(torch.randn(2, 5, 8))
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        channel_axis: int | None = None,
    ) -> None:
        with argument_errors("RMSNorm"):
            shape = layer_norm.check_layer(
                normalized_shape, 0 if eps is None else eps, channel_axis
            )
        super().__init__(list(shape), eps, elementwise_affine, device, dtype)
        self.channel_axis = channel_axis

    def forward(
        self,
        x: Tensor,
        *,
        activation: Choice = None,
        modulation: Modulation | None = None,
        gate: Tensor | None = None,
        gate_first: bool = False,
        inplace: bool = False,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        return functional.rms_norm(
            x,
            self.normalized_shape,
            self.weight,
            self.norm_eps,
            channel_axis=self.channel_axis,
            activation=activation,
            modulation=modulation,
            gate=gate,
            gate_first=gate_first,
            inplace=inplace,
            out_dtype=out_dtype,
        )


class _WithRunningStatistics(_TakesActivation, _private.NormBase):
    """The base of batch and instance norm. Its constructor has batch norm's defaults."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: Choice = None,
    ) -> None:
        with argument_errors(type(self).__name__):
            batch_norm.check_layer(num_features, eps, momentum, activation)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        self.activation = activation


class _BatchNorm(_WithRunningStatistics):
    def forward(
        self,
        input: Tensor,
        *,
        shortcut: Tensor | None = None,
        inplace: bool = False,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        return forwards.batch_norm(
            self, input, self.activation, shortcut=shortcut, inplace=inplace, out_dtype=out_dtype
        )


class _InstanceNorm(_WithRunningStatistics):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: Choice = None,
    ) -> None:
        super().__init__(
            num_features,
            eps,
            momentum,
            affine,
            track_running_stats,
            device,
            dtype,
            bias=bias,
            activation=activation,
        )

    def forward(
        self,
        input: Tensor,
        *,
        lengths: Lengths | None = None,
        modulation: Modulation | None = None,
        offset: Tensor | None = None,
        shortcut: Tensor | None = None,
        inplace: bool = False,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        return forwards.instance_norm(
            self,
            input,
            self.activation,
            lengths=lengths,
            modulation=modulation,
            offset=offset,
            shortcut=shortcut,
            inplace=inplace,
            out_dtype=out_dtype,
        )


@documented("batch_norm")
class BatchNorm1d(_BatchNorm, nn.BatchNorm1d):
    """A `torch.nn.BatchNorm1d`, which standardizes each channel of `(N, C)` or `(N, C, L)`.

    >>> y = BatchNorm1d(6, activation="relu")(torch.randn(2, 6, 5))
    """


@documented("batch_norm")
class BatchNorm2d(_BatchNorm, nn.BatchNorm2d):
    """A `torch.nn.BatchNorm2d`, which standardizes each channel of `(N, C, H, W)`.

    >>> y = BatchNorm2d(6, activation="relu")(torch.randn(2, 6, 5, 5))
    """


@documented("batch_norm")
class BatchNorm3d(_BatchNorm, nn.BatchNorm3d):
    """A `torch.nn.BatchNorm3d`, which standardizes each channel of `(N, C, D, H, W)`.

    >>> y = BatchNorm3d(6, activation="relu")(torch.randn(2, 6, 3, 5, 5))
    """


@documented("instance_norm")
class InstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d):
    """A `torch.nn.InstanceNorm1d`, which standardizes each sample's channels of `(N, C, L)`.

    >>> y = InstanceNorm1d(6)(torch.randn(2, 6, 5), lengths=[5, 3])
    """


@documented("instance_norm")
class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d):
    """A `torch.nn.InstanceNorm2d`, which standardizes each sample's channels of `(N, C, H, W)`.

    >>> y = InstanceNorm2d(6)(torch.randn(2, 6, 5, 5))
    """


@documented("instance_norm")
class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d):
    """A `torch.nn.InstanceNorm3d`, which standardizes each sample's channels of `(N, C, D, H, W)`.

    >>> y = InstanceNorm3d(6)(torch.randn(2, 6, 3, 5, 5))
    """


@documented("batch_norm")
class SyncBatchNorm(_BatchNorm, _private.BatchNorm):
    """A batch norm over the inputs of many ranks, like `torch.nn.SyncBatchNorm`, on CPUs too.

    It is no subclass of PyTorch's module, which DistributedDataParallel refuses on the CPU.
    `process_group=None` means all ranks.

    >>> y = SyncBatchNorm(6, activation="relu")(torch.randn(2, 6, 5))
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: ProcessGroup | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: Choice = None,
    ) -> None:
        super().__init__(
            num_features,
            eps,
            momentum,
            affine,
            track_running_stats,
            device,
            dtype,
            bias=bias,
            activation=activation,
        )
        self.process_group = process_group

    _check_input_dim = _private.check_sync_input

    def forward(
        self,
        input: Tensor,
        *,
        shortcut: Tensor | None = None,
        inplace: bool = False,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        return forwards.batch_norm(
            self,
            input,
            self.activation,
            process_group=forwards.group_to_sync(self, self.process_group),
            shortcut=shortcut,
            inplace=inplace,
            out_dtype=out_dtype,
        )

    @classmethod
    def convert_sync_batchnorm(
        cls, module: nn.Module, process_group: ProcessGroup | None = None
    ) -> nn.Module:
        """Returns `module` with every batch norm replaced by one that has the same tensors."""
        if not isinstance(module, _private.BatchNorm):
            for name, child in module.named_children():
                module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
            return module
        settings = eps_of(module), module.momentum, module.affine, module.track_running_stats
        activation = module.activation if isinstance(module, _BatchNorm) else None
        converted = cls(module.num_features, *settings, process_group, activation=activation)
        for name in "weight", "bias", "running_mean", "running_var", "num_batches_tracked":
            setattr(converted, name, getattr(module, name))
        if hasattr(module, "qconfig"):
            converted.qconfig = module.qconfig
        return converted.train(module.training)
