"""Subclasses of Paddle's layers, with the same arguments, parameters and checkpoints.

No `forward` has keyword-only arguments, since `fleet.utils.recompute` refuses such a signature.
"""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle._typing import DTypeLike, PlaceLike
from paddle.base.dygraph_utils import _append_activation_in_dygraph
from paddle.pir_utils import append_activation_in_pir

from normkit._core.activations import ACTIVATIONS, OFFERED, Choice
from normkit._docstrings import documented
from normkit._ops import batch_norm, group_norm, layer_norm, local_response_norm
from normkit.paddle import functional
from normkit.paddle._layers import spectral
from normkit.paddle._layers.guard import GuardsEpsilon
from normkit.paddle._operators import arguments

_Attribute = paddle.ParamAttr | bool | None


class TakesActivation(GuardsEpsilon):
    """A norm that can apply an activation in the same pass.

    A subclass has `_normalize(input, activation, **keywords)`. Its `forward` passes the layer's own
    activation, and a patched `Sequential` passes that of the next layer.
    """

    def _own_activation(self) -> Choice:
        return self._activation


class _WithinSamples(TakesActivation):
    """The base of group and instance norm, whose statistics are each sample's own."""

    def forward(
        self,
        input: Tensor,
        lengths: Tensor | Sequence[int] | None = None,
        modulation: tuple[Tensor, Tensor] | None = None,
        offset: Tensor | None = None,
        shortcut: Tensor | None = None,
        inplace: bool = False,
        out_dtype: DTypeLike | None = None,
    ) -> Tensor:
        return self._normalize(
            input,
            self._own_activation(),
            lengths=lengths,
            modulation=modulation,
            offset=offset,
            shortcut=shortcut,
            inplace=inplace,
            out_dtype=out_dtype,
        )


class _AcrossSamples(TakesActivation):
    """The base of both of Paddle's kinds of batch norm."""

    def forward(
        self,
        input: Tensor,
        shortcut: Tensor | None = None,
        inplace: bool = False,
        out_dtype: DTypeLike | None = None,
    ) -> Tensor:
        return self._normalize(
            input, self._own_activation(), shortcut=shortcut, inplace=inplace, out_dtype=out_dtype
        )


FUSING_FORWARDS = _WithinSamples.forward, _AcrossSamples.forward
"""A layer with another `forward` may do more than `_normalize`, and so cannot be fused."""


@documented("group_norm")
class GroupNorm(_WithinSamples, nn.GroupNorm):
    """A `paddle.nn.GroupNorm`, which standardizes each sample's groups of channels.

    `eps` is another name for `epsilon`.

    >>> y = GroupNorm(3, 6, data_format="NLC", activation="silu")(paddle.randn([2, 5, 6]))
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        epsilon: float = 1e-5,
        *,
        affine: bool = True,
        device: PlaceLike | None = None,
        dtype: DTypeLike | None = None,
        weight_attr: _Attribute = None,
        bias_attr: _Attribute = None,
        data_format: str = "NCHW",
        name: str | None = None,
        eps: float | None = None,
        activation: Choice = None,
    ) -> None:
        epsilon = epsilon if eps is None else eps
        with arguments.argument_errors("GroupNorm"):
            group_norm.check_layer(num_groups, num_channels, epsilon, activation)
        arguments.channel_axis("GroupNorm", data_format)
        super().__init__(
            num_groups,
            num_channels,
            epsilon,
            affine=affine,
            device=device,
            dtype=dtype,
            weight_attr=weight_attr,
            bias_attr=bias_attr,
            data_format=data_format,  # type: ignore[arg-type]
            name=name,
        )
        self._activation = activation

    def _normalize(self, input: Tensor, activation: Choice, **keywords: Any) -> Tensor:
        return functional._group_norm(
            input,
            self._num_groups,
            self._norm_epsilon,
            self.weight,
            self.bias,
            self._data_format,
            activation=activation,
            **keywords,
        )


@documented("local_response_norm")
class LocalResponseNorm(nn.LocalResponseNorm):
    """A `paddle.nn.LocalResponseNorm`, which damps each value by the squares in nearby channels.

    >>> y = LocalResponseNorm(3)(paddle.randn([2, 6, 5, 5]))
    """

    def __init__(
        self,
        size: int,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 1.0,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        with arguments.argument_errors("LocalResponseNorm"):
            local_response_norm.check_window(size, alpha, beta, k)
        arguments.channel_axis("LocalResponseNorm", data_format)
        super().__init__(size, alpha, beta, k, data_format, name)  # type: ignore[arg-type]

    def forward(self, input: Tensor) -> Tensor:
        return functional.local_response_norm(
            input, self.size, self.alpha, self.beta, self.k, self.data_format
        )


@documented("layer_norm")
class LayerNorm(GuardsEpsilon, nn.LayerNorm):
    """A `paddle.nn.LayerNorm`, which standardizes over the last axes, or over `channel_axis`.

    As in Paddle, the parameters are flat. `eps` is another name for `epsilon`.

    >>> y = LayerNorm(6, channel_axis=1)(paddle.randn([2, 6, 5, 5]))
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        epsilon: float = 1e-5,
        *,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: PlaceLike | None = None,
        dtype: DTypeLike | None = None,
        weight_attr: _Attribute = None,
        bias_attr: _Attribute = None,
        name: str | None = None,
        eps: float | None = None,
        channel_axis: int | None = None,
    ) -> None:
        epsilon = epsilon if eps is None else eps
        with arguments.argument_errors("LayerNorm"):
            shape = layer_norm.check_layer(normalized_shape, epsilon, channel_axis)
        super().__init__(
            shape,
            epsilon,
            elementwise_affine=elementwise_affine,
            bias=bias,
            device=device,
            dtype=dtype,
            weight_attr=weight_attr,
            bias_attr=bias_attr,
            name=name,
        )
        self._channel_axis = channel_axis

    def forward(
        self,
        input: Tensor,
        activation: Choice = None,
        modulation: tuple[Tensor, Tensor] | None = None,
        gate: Tensor | None = None,
        gate_first: bool = False,
        inplace: bool = False,
        out_dtype: DTypeLike | None = None,
    ) -> Tensor:
        return functional.layer_norm(
            input,
            self._normalized_shape,
            self.weight,
            self.bias,
            self._norm_epsilon,
            channel_axis=self._channel_axis,
            activation=activation,
            modulation=modulation,
            gate=gate,
            gate_first=gate_first,
            inplace=inplace,
            out_dtype=out_dtype,
        )


def _check_arguments(
    layer: nn.Layer,
    num_features: int,
    epsilon: float,
    momentum: float,
    data_format: str,
    activation: Choice,
) -> None:
    """Checks an instance or batch norm's arguments before Paddle's constructor sees them."""
    name = type(layer).__name__
    with arguments.argument_errors(name):
        batch_norm.check_layer(num_features, epsilon, momentum, activation)
    arguments.channel_axis(name, data_format)


class _InstanceNorm(_WithinSamples):
    """The base of the three instance norms. Its default `data_format` is the 2D layer's."""

    def __init__(
        self,
        num_features: int,
        epsilon: float = 1e-5,
        momentum: float = 0.9,
        weight_attr: _Attribute = None,
        bias_attr: _Attribute = None,
        data_format: str = "NCHW",
        name: str | None = None,
        *,
        activation: Choice = None,
    ) -> None:
        _check_arguments(self, num_features, epsilon, momentum, data_format, activation)
        super().__init__(num_features, epsilon, momentum, weight_attr, bias_attr, data_format, name)  # type: ignore[call-arg,arg-type]
        self._activation = activation

    def _normalize(self, input: Tensor, activation: Choice, **keywords: Any) -> Tensor:
        self._check_input_dim(input)
        return functional.instance_norm(
            input,
            weight=self.scale,
            bias=self.bias,
            eps=self._norm_epsilon,
            data_format=self._data_format,
            activation=activation,
            **keywords,
        )


@documented("instance_norm")
class InstanceNorm1D(_InstanceNorm, nn.InstanceNorm1D):
    """A `paddle.nn.InstanceNorm1D`, which standardizes each channel of each sequence.

    >>> y = InstanceNorm1D(6)(paddle.randn([2, 6, 5]), lengths=[5, 3])
    """

    def __init__(
        self,
        num_features: int,
        epsilon: float = 1e-5,
        momentum: float = 0.9,
        weight_attr: _Attribute = None,
        bias_attr: _Attribute = None,
        data_format: str = "NCL",
        name: str | None = None,
        *,
        activation: Choice = None,
    ) -> None:
        super().__init__(
            num_features,
            epsilon,
            momentum,
            weight_attr,
            bias_attr,
            data_format,
            name,
            activation=activation,
        )


@documented("instance_norm")
class InstanceNorm2D(_InstanceNorm, nn.InstanceNorm2D):
    """A `paddle.nn.InstanceNorm2D`, which standardizes each channel of each image.

    >>> y = InstanceNorm2D(6)(paddle.randn([2, 6, 5, 5]))
    """


@documented("instance_norm")
class InstanceNorm3D(_InstanceNorm, nn.InstanceNorm3D):
    """A `paddle.nn.InstanceNorm3D`, which standardizes each channel of each volume.

    >>> y = InstanceNorm3D(6)(paddle.randn([2, 6, 3, 5, 5]))
    """

    def __init__(
        self,
        num_features: int,
        epsilon: float = 1e-5,
        momentum: float = 0.9,
        weight_attr: _Attribute = None,
        bias_attr: _Attribute = None,
        data_format: str = "NCDHW",
        name: str | None = None,
        *,
        activation: Choice = None,
    ) -> None:
        super().__init__(
            num_features,
            epsilon,
            momentum,
            weight_attr,
            bias_attr,
            data_format,
            name,
            activation=activation,
        )


class _BatchNorm(_AcrossSamples):
    """The base of the three batch norms. Its default `data_format` is the 2D layer's."""

    def __init__(
        self,
        num_features: int,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        weight_attr: _Attribute = None,
        bias_attr: _Attribute = None,
        data_format: str = "NCHW",
        use_global_stats: bool | None = None,
        name: str | None = None,
        *,
        activation: Choice = None,
    ) -> None:
        _check_arguments(self, num_features, epsilon, momentum, data_format, activation)
        native: Any = super()  # The class after this one is Paddle's layer of the same rank.
        native.__init__(
            num_features,
            momentum,
            epsilon,
            weight_attr,
            bias_attr,
            data_format,
            use_global_stats,
            name,
        )
        self._activation = activation

    def _normalize(self, input: Tensor, activation: Choice, **keywords: Any) -> Tensor:
        self._check_data_format(self._data_format)
        self._check_input_dim(input)
        return functional.batch_norm(
            input,
            self._mean,
            self._variance,
            self.weight,
            self.bias,
            training=self.training,
            momentum=self._momentum,
            epsilon=self._norm_epsilon,
            data_format=self._data_format,
            use_global_stats=self._use_global_stats,
            activation=activation,
            **keywords,
        )


@documented("batch_norm")
class BatchNorm1D(_BatchNorm, nn.BatchNorm1D):
    """A `paddle.nn.BatchNorm1D`, which standardizes each channel over a batch of sequences.

    >>> y = BatchNorm1D(6, activation="relu")(paddle.randn([2, 6, 5]))
    """

    def __init__(
        self,
        num_features: int,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        weight_attr: _Attribute = None,
        bias_attr: _Attribute = None,
        data_format: str = "NCL",
        use_global_stats: bool | None = None,
        name: str | None = None,
        *,
        activation: Choice = None,
    ) -> None:
        super().__init__(
            num_features,
            momentum,
            epsilon,
            weight_attr,
            bias_attr,
            data_format,
            use_global_stats,
            name,
            activation=activation,
        )


@documented("batch_norm")
class BatchNorm2D(_BatchNorm, nn.BatchNorm2D):
    """A `paddle.nn.BatchNorm2D`, which standardizes each channel over a batch of images.

    >>> y = BatchNorm2D(6, activation="relu")(paddle.randn([2, 6, 5, 5]))
    """


@documented("batch_norm")
class BatchNorm3D(_BatchNorm, nn.BatchNorm3D):
    """A `paddle.nn.BatchNorm3D`, which standardizes each channel over a batch of volumes.

    >>> y = BatchNorm3D(6, activation="relu")(paddle.randn([2, 6, 3, 5, 5]))
    """

    def __init__(
        self,
        num_features: int,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        weight_attr: _Attribute = None,
        bias_attr: _Attribute = None,
        data_format: str = "NCDHW",
        use_global_stats: bool | None = None,
        name: str | None = None,
        *,
        activation: Choice = None,
    ) -> None:
        super().__init__(
            num_features,
            momentum,
            epsilon,
            weight_attr,
            bias_attr,
            data_format,
            use_global_stats,
            name,
            activation=activation,
        )


# This maps each `act` of `nn.BatchNorm` that kernels compute to normkit's name for it.
_FUSED_ACTS: dict[str, Choice] = {name: name for name in OFFERED if not ACTIVATIONS[name].parameter}
_FUSED_ACTS |= {"swish": "silu", "hard_swish": "hardswish", "elu": ("elu", 1.0)}


@documented(
    "batch_norm",
    act="The name of one of Paddle's activations, which follows the norm.",
    is_test="It has no effect here: `eval()` sets the mode.",
    in_place="It has no effect here: a call takes `inplace`.",
    moving_mean_name="The name of the running mean.",
    moving_variance_name="The name of the running variance.",
    do_model_average_for_mean_and_var="Whether model averaging covers the running statistics.",
    trainable_statistics="Whether to use the input's statistics in evaluation too.",
)
class BatchNorm(_AcrossSamples, nn.BatchNorm):
    """The older `paddle.nn.BatchNorm`, which standardizes each channel over the whole batch.

    An `act` that a kernel has runs in the same pass.

    >>> y = BatchNorm(6, act="relu")(paddle.randn([2, 6, 5, 5]))
    """

    def _own_activation(self) -> Choice:
        return _FUSED_ACTS.get(self._act, self._act)  # type: ignore[arg-type]

    def _normalize(self, input: Tensor, activation: Choice, **keywords: Any) -> Tensor:
        is_fused = self._act is None or self._act in _FUSED_ACTS
        training = (self.training or self._trainable_statistics) and not self._use_global_stats
        y = functional.batch_norm(
            input,
            self._mean,
            self._variance,
            self.weight,
            self.bias,
            training=bool(training),
            momentum=self._momentum,
            epsilon=self._norm_epsilon,
            data_format=self._data_layout,
            activation=activation if is_fused else None,
            **keywords,
        )
        if is_fused:
            return y
        if paddle.in_dynamic_mode():
            return _append_activation_in_dygraph(y, self._act)
        return append_activation_in_pir(y, self._act)


@documented("spectral_norm")
class SpectralNorm(nn.SpectralNorm):
    """A `paddle.nn.SpectralNorm`, which divides a weight by its estimated largest singular value.

    Each call starts from the same `u` and `v`.

    >>> weight = SpectralNorm([4, 3], power_iters=5)(paddle.randn([4, 3]))
    """

    def forward(self, x: Tensor) -> Tensor:
        u, v = spectral.iterate(
            x, self.weight_u, self.weight_v, self._dim, self._power_iters, self._eps
        )
        return spectral.scale(x, u, v, self._dim)


REPLACEMENTS: dict[type[nn.Layer], type[nn.Layer]] = {
    nn.GroupNorm: GroupNorm,
    nn.LocalResponseNorm: LocalResponseNorm,
    nn.LayerNorm: LayerNorm,
    nn.InstanceNorm1D: InstanceNorm1D,
    nn.InstanceNorm2D: InstanceNorm2D,
    nn.InstanceNorm3D: InstanceNorm3D,
    nn.BatchNorm1D: BatchNorm1D,
    nn.BatchNorm2D: BatchNorm2D,
    nn.BatchNorm3D: BatchNorm3D,
    nn.BatchNorm: BatchNorm,
    nn.SpectralNorm: SpectralNorm,
}
"""`patch` replaces each of Paddle's layers by the class that this table gives for it."""

for _layer in REPLACEMENTS.values():
    _layer.__module__ = "normkit.paddle"  # Pickles name the public path.
