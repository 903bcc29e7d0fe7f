"""Replacements for the `forward` of PyTorch's own norm modules, and of their subclasses."""

import sys
from collections.abc import Callable, Mapping, Sequence

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normkit.torch import _private, functional, parametrizations
from normkit.torch._layers import forwards
from normkit.torch._operators.arguments import ArgumentTypeError, ArgumentValueError

ARGUMENT_ERRORS = ArgumentValueError, ArgumentTypeError
"""After these errors a converted module calls PyTorch, which also takes nested tensors."""

Function = Callable[..., object]

OURS: dict[type[nn.Module], Callable[..., Tensor]] = {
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
_FUNCTIONS = {
    getattr(F, name): getattr(functional, name) for name in functional.__all__ if hasattr(F, name)
}


def is_genuine(method: Function | None, owner: type) -> bool:
    """Returns whether the method was written in the owner's body, and not assigned to it since."""
    code = getattr(method, "__code__", None)
    is_named = code is not None and code.co_qualname.startswith(f"{owner.__qualname__}.")
    return is_named and getattr(method, "__globals__", None) is vars(sys.modules[owner.__module__])


def replacement(cls: type[nn.Module]) -> Function | None:
    """Returns normkit's `forward` for the class, or None unless it computes what PyTorch's does."""
    for base, ours in OURS.items():
        names = [name for name in _private.NORM_METHODS if hasattr(base, name)]
        methods = [getattr(cls, name, None) for name in names]
        if issubclass(cls, base) and all(is_genuine(method, base) for method in methods):
            return ours
    return None


def _with_fallback(ours: Function, native: Function) -> Function:
    def function(*arguments: object, **keywords: object) -> object:
        try:
            return ours(*arguments, **keywords)
        except ARGUMENT_ERRORS:
            return native(*arguments, **keywords)

    return function


class _Redirect(TorchFunctionMode):
    """A mode in which calls of PyTorch's norm functions go to normkit's."""

    def __torch_function__(
        self,
        function: Function,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        keywords = dict(kwargs or {})
        if (ours := _FUNCTIONS.get(function)) and keywords.get("out") is None:
            keywords.pop("out", None)
            function = _with_fallback(ours, function)
        return function(*args, **keywords)


def redirected(method: Function) -> Function:
    """Wraps a subclass's `forward`, so that its calls of PyTorch's norms become normkit's."""

    def forward(*arguments: object, **keywords: object) -> object:
        with _Redirect():
            return method(*arguments, **keywords)

    return forward
