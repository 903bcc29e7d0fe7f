"""`patch` and `unpatch`, which convert a model's norms in place."""

import logging
from typing import TypeVar

from torch import nn

from normkit.torch._patching import forwards, hand_written, norms, stored, weight_hooks

_Module = TypeVar("_Module", bound=nn.Module)

_log = logging.getLogger("normkit")

stored.register_names()


def patch(model: _Module) -> _Module:
    """Makes the model's norms run on normkit's kernels, in place, and returns the model.

    It converts PyTorch's norm modules and their subclasses, weight and spectral norm, and
    transformers' hand-written RMS norms. In an `nn.Sequential`, a group, batch or instance norm is
    fused with the activation after it. Classes, parameters, hooks and `state_dict` keys stay as
    they were. The logger `normkit` names any norms that are left.

    For example, `patch(nn.Sequential(nn.GroupNorm(8, 32), nn.SiLU()))` runs as one kernel.
    """
    modules = modules_of("patch", model)
    for module in modules:
        convert(module)
    hooks = [hook for module in modules for hook in weight_hooks.converted(module)]
    converted = len(hooks) + sum(map(_is_converted_norm, modules))
    left = [type(module).__name__ for module in modules if why_left(module)]
    message = f"normkit.torch.patch converted {converted} norms and left {len(left)}"
    if left or converted == 0:
        names = f" ({', '.join(sorted(set(left)))})" if left else ""
        _log.warning('%s%s. torch.compile(model, backend="normkit") reaches more.', message, names)
    else:
        _log.info("%s.", message)
    return model


def unpatch(model: _Module) -> _Module:
    """Undoes `patch`, in place, and returns the model."""
    for module in modules_of("unpatch", model):
        revert(module)
    return model


def modules_of(function: str, model: object) -> list[nn.Module]:
    """Returns all modules of the model. `function` is the caller's name, for the error."""
    if not isinstance(model, nn.Module):
        found = type(model).__name__
        raise TypeError(f"{function}: model is a {found}, expected a torch.nn.Module")
    return list(model.modules())


def convert(module: nn.Module) -> None:
    """Converts one module and its weight hooks, but not its children."""
    weight_hooks.convert(module)
    if not forwards.installed(module) and (kind := forwards.kind_of(module)) is not None:
        forwards.Forward(module, kind, stored.restore).install()


def revert(module: nn.Module) -> None:
    weight_hooks.revert(module)
    if forwards.remove(module):
        vars(module).pop(hand_written.RECIPES, None)


def why_left(module: nn.Module) -> str | None:
    """Returns why `patch` has left a module that seems to be a norm, or None for any other."""
    is_ours = any(cls.__module__.startswith("normkit.") for cls in type(module).__mro__)
    if is_ours or _is_converted_norm(module):
        return None
    if isinstance(module, norms.MODULES):
        return "the instance has a forward of its own"
    # A block may be named after the norm that it holds, or lacks: `NoLayerNormConvLayer`.
    is_block = any(_is_named(part, "norm", "conv") for part in [*module.modules()][1:])
    return "written by hand" if _is_named(module, "norm") and not is_block else None


def _is_named(module: nn.Module, *words: str) -> bool:
    return any(word in type(module).__name__.lower() for word in words)


def _is_converted_norm(module: nn.Module) -> bool:
    forward = forwards.installed(module)
    is_norm = isinstance(module, norms.MODULES)
    return forward is not None and (is_norm or forward.kind in ("norm", "hand_written"))
