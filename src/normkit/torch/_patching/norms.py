"""Replacements for the `forward` of PyTorch's own norm modules."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.utils import parametrizations as stock

from normkit.torch import _forwards, parametrizations
from normkit.torch._conventions import ArgumentTypeError, ArgumentValueError

REFUSALS = ArgumentValueError, ArgumentTypeError
"""A converted module hands what normkit refuses to PyTorch, which takes nested tensors and more."""


def _guarded(ours: Callable[..., Tensor], theirs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(theirs)
    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Tensor:
        try:
            return ours(self, *arguments, **keywords)
        except REFUSALS:
            return theirs(self, *arguments, **keywords)

    return forward


_OURS: dict[Any, Callable[..., Tensor]] = {
    nn.GroupNorm: _forwards.group_norm,
    nn.LocalResponseNorm: _forwards.local_response_norm,
    nn.LayerNorm: _forwards.layer_norm,
    nn.RMSNorm: _forwards.rms_norm,
    _BatchNorm: _forwards.batch_norm,
    nn.SyncBatchNorm: _forwards.sync_batch_norm,
    _InstanceNorm: _forwards.instance_norm,
    stock._WeightNorm: parametrizations._WeightNorm.forward,
    stock._SpectralNorm: parametrizations._SpectralNorm.forward,
}
GUARDED = {cls: _guarded(ours, cls.forward) for cls, ours in _OURS.items()}
# The methods that hold a module's arithmetic.
_METHODS = "forward", "_apply_instance_norm", "_handle_no_batch_input"


def replacement(cls: Any) -> Callable[..., Tensor] | None:
    """None unless the class computes what PyTorch's does."""
    for base, forward in GUARDED.items():
        is_same = all(getattr(cls, name, None) is getattr(base, name, None) for name in _METHODS)
        if is_same and issubclass(cls, base):
            return forward
    return None
