"""The operators as functions, with the signatures of PyTorch's own.

Keyword arguments add steps to the same pass over memory, and absent ones drop out:

    h = input + offset                    with gate_first: h = input * silu(gate)
    n = norm(h) * weight + bias
    m = n * (1 + scale) + shift           modulation=(scale, shift)
    y = activation(m + shortcut)          then, without gate_first: y * silu(gate)

The result is rounded once, to `out_dtype`. With `inplace` it overwrites the input.
"""

from collections.abc import Sequence as _Sequence

from torch import Tensor
from torch import dtype as _dtype

from normkit import _ops
from normkit._core.activations import Choice as _Choice
from normkit._docstrings import documented as _documented
from normkit._ops.layer_norm import as_shape as _as_shape
from normkit._ops.parts import GroupNormOfPart as _GroupNormOfPart
from normkit._ops.parts import GroupStatistics
from normkit._ops.weight_norm import axis_for_dim as _axis_for_dim
from normkit.torch import _extras
from normkit.torch._dispatch import apply as _apply
from normkit.torch._operators.aliases import ProcessGroup as _ProcessGroup
from normkit.torch._sharding import parts as _parts
from normkit.torch._sharding import ranks as _ranks

__all__ = [
    "GroupStatistics",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "group_norm",
    "group_statistics",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "normalize",
    "renorm",
    "rms_norm",
    "weight_norm",
]

# PyTorch's renorm adds this number to the norm that it divides by.
_RENORM_EPS = 1e-7


@_documented("group_norm")
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: _Choice = None,
    lengths: Tensor | _Sequence[int] | None = None,
    modulation: tuple[Tensor, Tensor] | None = None,
    process_group: _ProcessGroup | None = None,
    statistics: GroupStatistics[Tensor] | None = None,
    offset: Tensor | None = None,
    shortcut: Tensor | None = None,
    inplace: bool = False,
    out_dtype: _dtype | None = None,
) -> Tensor:
    """Standardizes each sample's groups of channels, like `torch.nn.functional.group_norm`.

    >>> group_norm(torch.randn(2, 6, 5), 3, offset=torch.randn(2, 6), activation="silu").shape
    torch.Size([2, 6, 5])
    """
    arrays: dict[str, Tensor | None] = {"x": input, "weight": weight, "bias": bias}
    attributes = {"groups": num_groups, "eps": eps, "activation": activation}
    if not (modulation is None and lengths is None and offset is None and shortcut is None):
        arrays |= _extras.gather(
            "group_norm", input, modulation, lengths, offset=offset, shortcut=shortcut
        )
    if process_group is None and statistics is None:
        return _apply(_ops.GroupNorm, arrays, attributes, out_dtype, inplace)
    _extras.exclusive(process_group=process_group, statistics=statistics, lengths=lengths)
    if statistics is not None:
        return _parts.normalize(arrays, attributes, statistics, out_dtype, inplace)
    assert process_group is not None
    return _ranks.normalize(
        _GroupNormOfPart, arrays, attributes, [process_group], out_dtype, inplace
    )


@_documented("group_statistics")
def group_statistics(
    input: Tensor,
    num_groups: int,
    previous: GroupStatistics[Tensor] | None = None,
    *,
    offset: Tensor | None = None,
) -> GroupStatistics[Tensor]:
    """Adds one part of an image to the statistics so far, for `group_norm(statistics=)`.

    >>> top = group_statistics(torch.zeros(1, 4, 2, 8), 2)
    >>> group_statistics(torch.ones(1, 4, 2, 8), 2, top).mean.tolist()
    [[0.5, 0.5]]
    """
    return _parts.accumulate({"x": input, "offset": offset}, num_groups, previous)


@_documented("instance_norm")
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: _Choice = None,
    lengths: Tensor | _Sequence[int] | None = None,
    modulation: tuple[Tensor, Tensor] | None = None,
    offset: Tensor | None = None,
    shortcut: Tensor | None = None,
    inplace: bool = False,
    out_dtype: _dtype | None = None,
) -> Tensor:
    """Standardizes each channel of each sample, like `torch.nn.functional.instance_norm`.

    >>> instance_norm(torch.tensor([[[1.0, 3.0, 9.0]]]), lengths=[2])
    tensor([[[-1.0000,  1.0000,  0.0000]]])
    """
    arrays = {
        "x": input,
        "weight": weight,
        "bias": bias,
        "running_mean": running_mean,
        "running_var": running_var,
    }
    if not (modulation is None and lengths is None and offset is None and shortcut is None):
        arrays |= _extras.gather(
            "instance_norm", input, modulation, lengths, offset=offset, shortcut=shortcut
        )
    attributes = {
        "training": use_input_stats,
        "momentum": momentum,
        "eps": eps,
        "activation": activation,
    }
    return _apply(_ops.InstanceNorm, arrays, attributes, out_dtype, inplace)


@_documented("batch_norm")
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: _Choice = None,
    shortcut: Tensor | None = None,
    inplace: bool = False,
    out_dtype: _dtype | None = None,
) -> Tensor:
    """Standardizes each channel over the whole batch, like `torch.nn.functional.batch_norm`.

    >>> batch_norm(torch.tensor([[1.0], [3.0]]), None, None, training=True, activation="relu").T
    tensor([[0.0000, 1.0000]])
    """
    if isinstance(input, Tensor) and input.ndim == 1 and not input.numel():  # PyTorch allows this.
        return input if inplace else input.to(out_dtype, copy=True)
    arrays = {
        "x": input,
        "weight": weight,
        "bias": bias,
        "shortcut": shortcut,
        "running_mean": running_mean,
        "running_var": running_var,
    }
    attributes = {"training": training, "momentum": momentum, "eps": eps, "activation": activation}
    return _apply(_ops.BatchNorm, arrays, attributes, out_dtype, inplace)


@_documented("layer_norm")
def layer_norm(
    input: Tensor,
    normalized_shape: int | _Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    channel_axis: int | None = None,
    activation: _Choice = None,
    modulation: tuple[Tensor, Tensor] | None = None,
    gate: Tensor | None = None,
    gate_first: bool = False,
    inplace: bool = False,
    out_dtype: _dtype | None = None,
) -> Tensor:
    """Standardizes over the last axes or `channel_axis`, like `torch.nn.functional.layer_norm`.

    >>> layer_norm(torch.tensor([[1.0, 3.0]]), 2)
    tensor([[-1.0000,  1.0000]])
    """
    arrays: dict[str, Tensor | None] = {"x": input, "weight": weight, "bias": bias}
    if modulation is not None or gate is not None:
        arrays |= _extras.gather("layer_norm", input, modulation, gate=gate)
    attributes = {
        "normalized_shape": _as_shape(normalized_shape),
        "eps": eps,
        "channel_axis": channel_axis,
        "activation": activation,
        "gate_first": gate_first,
    }
    return _apply(_ops.LayerNorm, arrays, attributes, out_dtype, inplace)


@_documented("rms_norm")
def rms_norm(
    input: Tensor,
    normalized_shape: int | _Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    channel_axis: int | None = None,
    activation: _Choice = None,
    modulation: tuple[Tensor, Tensor] | None = None,
    gate: Tensor | None = None,
    gate_first: bool = False,
    inplace: bool = False,
    out_dtype: _dtype | None = None,
) -> Tensor:
    """Divides by the root mean square over the last axes, like `torch.nn.functional.rms_norm`.

    >>> rms_norm(torch.tensor([[1.0, 7.0]]), 2)
    tensor([[0.2000, 1.4000]])
    """
    arrays: dict[str, Tensor | None] = {"x": input, "weight": weight}
    if modulation is not None or gate is not None:
        arrays |= _extras.gather("rms_norm", input, modulation, gate=gate)
    attributes = {
        "normalized_shape": _as_shape(normalized_shape),
        "eps": eps,
        "channel_axis": channel_axis,
        "activation": activation,
        "gate_first": gate_first,
    }
    return _apply(_ops.RMSNorm, arrays, attributes, out_dtype, inplace)


@_documented("add_layer_norm")
def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | _Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    channel_axis: int | None = None,
    modulation: tuple[Tensor, Tensor] | None = None,
    out_dtype: _dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `layer_norm(input + residual)` and `input + residual`, from one pass over memory.

    >>> y, total = add_layer_norm(torch.randn(2, 5, 8), torch.randn(2, 5, 8), 8)
    """
    arrays: dict[str, Tensor | None] = {
        "x": input,
        "weight": weight,
        "bias": bias,
        "residual": residual,
    }
    if modulation is not None:
        arrays |= _extras.gather("add_layer_norm", input, modulation)
    attributes = {
        "normalized_shape": _as_shape(normalized_shape),
        "eps": eps,
        "channel_axis": channel_axis,
    }
    return _apply(_ops.AddLayerNorm, arrays, attributes, out_dtype)


@_documented("add_rms_norm")
def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | _Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    channel_axis: int | None = None,
    modulation: tuple[Tensor, Tensor] | None = None,
    out_dtype: _dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `rms_norm(input + residual)` and `input + residual`, from one pass over memory.

    >>> y, total = add_rms_norm(torch.randn(2, 5, 8), torch.randn(2, 5, 8), 8)
    """
    arrays: dict[str, Tensor | None] = {"x": input, "weight": weight, "residual": residual}
    if modulation is not None:
        arrays |= _extras.gather("add_rms_norm", input, modulation)
    attributes = {
        "normalized_shape": _as_shape(normalized_shape),
        "eps": eps,
        "channel_axis": channel_axis,
    }
    return _apply(_ops.AddRMSNorm, arrays, attributes, out_dtype)


@_documented("normalize")
def normalize(
    input: Tensor,
    p: float = 2.0,
    dim: int | _Sequence[int] | None = 1,
    eps: float = 1e-12,
    *,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: _Choice = None,
    inplace: bool = False,
    out_dtype: _dtype | None = None,
) -> Tensor:
    """Scales the vectors along `dim` to unit length, like `torch.nn.functional.normalize`.

    >>> normalize(torch.tensor([[3.0, 4.0]]))
    tensor([[0.6000, 0.8000]])
    """
    arrays: dict[str, Tensor | None] = {"x": input, "weight": weight, "bias": bias}
    attributes = {"p": p, "axis": _as_shape(dim), "eps": eps, "activation": activation}
    return _apply(_ops.Normalize, arrays, attributes, out_dtype, inplace)


@_documented("local_response_norm")
def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """Damps each value by the squares in its neighbouring channels, like PyTorch's function.

    >>> local_response_norm(torch.ones(1, 4, 1), 3, alpha=3, beta=1).flatten()
    tensor([0.3333, 0.2500, 0.2500, 0.3333])
    """
    attributes = {"size": size, "alpha": alpha, "beta": beta, "k": k}
    return _apply(_ops.LocalResponseNorm, {"x": input}, attributes)


@_documented("renorm")
def renorm(input: Tensor, p: float, dim: int, maxnorm: float, *, inplace: bool = False) -> Tensor:
    """Scales each slice whose p-norm exceeds `maxnorm` down to it, like `torch.renorm`.

    As PyTorch does, it adds 1e-7 to the norm that it divides by.

    >>> renorm(torch.tensor([[3.0, 4.0], [0.3, 0.4]]), 2, 0, 1.0).norm(dim=1)
    tensor([1.0000, 0.5000])
    """
    attributes = {"p": p, "axis": dim, "max_norm": maxnorm, "eps": _RENORM_EPS}
    return _apply(_ops.Renorm, {"x": input}, attributes, None, inplace)


@_documented("weight_norm")
def weight_norm(v: Tensor, g: Tensor, dim: int | None = 0) -> Tensor:
    """Returns the weight of direction `v` and length `g`. As in PyTorch, `dim=-1` means None.

    >>> weight_norm(torch.tensor([[3.0, 4.0]]), torch.tensor([0.5]))
    tensor([[0.3000, 0.4000]])
    """
    return _apply(_ops.WeightNorm, {"x": v, "gain": g}, {"axis": _axis_for_dim(dim)})
