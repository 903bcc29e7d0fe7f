"""Replacements for the `forward` of PyTorch's own norm modules, and of their subclasses."""

import sys
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normkit.torch import _private, functional, parametrizations
from normkit.torch._layers import forwards
from normkit.torch._operators.arguments import ArgumentTypeError, ArgumentValueError

REFUSALS = ArgumentValueError, ArgumentTypeError
"""A converted module hands what normkit refuses to PyTorch, which takes nested tensors and more."""

OURS: dict[Any, Callable[..., Tensor]] = {
    nn.GroupNorm: forwards.group_norm,
    nn.LocalResponseNorm: forwards.local_response_norm,
    nn.LayerNorm: forwards.layer_norm,
    nn.RMSNorm: forwards.rms_norm,
    _private.BatchNorm: forwards.batch_norm,
    nn.SyncBatchNorm: forwards.sync_batch_norm,
    _private.InstanceNorm: forwards.instance_norm,
    _private.WeightNorm: parametrizations._WeightNorm.forward,
    _private.SpectralNorm: parametrizations._SpectralNorm.forward,
}
MODULES = tuple(OURS)
# The methods that hold a module's arithmetic.
_METHODS = "forward", "_apply_instance_norm", "_handle_no_batch_input"
_FUNCTIONS = {
    getattr(F, name): getattr(functional, name) for name in functional.__all__ if hasattr(F, name)
}


def is_genuine(method: Any, owner: Any) -> bool:
    """Whether it was written in this class, whatever has been assigned there since."""
    code = getattr(method, "__code__", None)
    is_named = code is not None and code.co_qualname.startswith(f"{owner.__qualname__}.")
    return is_named and method.__globals__ is vars(sys.modules[owner.__module__])


def replacement(cls: Any) -> Callable[..., Tensor] | None:
    """None unless the class computes what PyTorch's does."""
    for base, ours in OURS.items():
        methods = [getattr(cls, name, None) for name in _METHODS if hasattr(base, name)]
        if issubclass(cls, base) and all(is_genuine(method, base) for method in methods):
            return _guarded(ours, cls.forward)
    return None


def _guarded(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    def function(*arguments: Any, **keywords: Any) -> Any:
        try:
            return ours(*arguments, **keywords)
        except REFUSALS:
            return theirs(*arguments, **keywords)

    return function


class _Redirect(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        keywords = dict(kwargs or {})
        if (ours := _FUNCTIONS.get(function)) and keywords.get("out") is None:
            keywords.pop("out", None)
            function = _guarded(ours, function)
        return function(*args, **keywords)


def redirected(method: Callable[..., Any]) -> Callable[..., Any]:
    """A subclass's own `forward`, whose calls of PyTorch's norm functions become normkit's."""

    def forward(*arguments: Any, **keywords: Any) -> Any:
        with _Redirect():
            return method(*arguments, **keywords)

    return forward
