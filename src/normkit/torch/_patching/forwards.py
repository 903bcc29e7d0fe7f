"""The `forward` that a converted module holds in its own `__dict__`.

Its class stays what it was, so every tool that looks a class up still knows the module.
"""

import functools
import itertools
import types
from collections.abc import Callable
from typing import NoReturn

import torch
from torch import nn

from normkit.torch import _private
from normkit.torch._patching import fusion, hand_written, norms

Kind = str
"""A kind says which `forward` a module gets. The kinds are

- "norm": one of PyTorch's norms;
- "subclass": a subclass of one, with a `forward` of its own;
- "sequential": an `nn.Sequential` in which an activation follows a norm;
- "hand_written": an RMS norm that is written in elementwise operators.
"""

# accelerate keeps the method that it wraps under the second name.
_PLACES = "forward", "_old_forward"
# A converted module also holds these methods, so that it can be pickled, copied and replicated.
_HELPERS = "__reduce_ex__", "__prepare_scriptable__", _private.REPLICATE
_is_compiling = torch.compiler.is_compiling


def kind_of(module: nn.Module) -> Kind | None:
    """Returns the kind of `forward` that the module should get, or None if it stays as it is."""
    cls = type(module)
    if isinstance(module, torch.jit.ScriptModule):
        return None
    if norms.replacement(cls):
        return "norm"
    if isinstance(module, nn.Sequential) and norms.is_genuine(cls.forward, nn.Sequential):
        pairs = itertools.pairwise(module)
        has_pair = any(isinstance(a, fusion.NORMS) and fusion.activation(b) for a, b in pairs)
        return "sequential" if has_pair else None
    home = getattr(cls.forward, "__module__", None) or ""
    if home.startswith(("diffusers.", "transformers")) and hand_written.recognize(module):
        return "hand_written"
    is_subclass = isinstance(module, norms.MODULES) and not home.startswith("normkit.")
    return "subclass" if is_subclass else None


def implementation(cls: type[nn.Module], kind: Kind) -> norms.Function | None:
    """Returns the function that stands in for the class's `forward`, or None if none can."""
    return _derive(cls, cls.forward, kind)  # type: ignore[arg-type]  # Classes are hashable.


@functools.cache
def _derive(cls: type[nn.Module], method: norms.Function, kind: Kind) -> norms.Function | None:
    match kind:
        case "norm":
            return norms.replacement(cls)
        case "subclass":
            return norms.redirected(method)
        case "sequential" if norms.is_genuine(method, nn.Sequential):
            return fusion.sequential
        case "hand_written":
            return hand_written.wrap(method)
    return None


class Forward:
    """A converted module's `forward`, which also keeps the module's copies converted.

    Pickles and copies call `restore(cls, kind)`, which makes an empty module with such a `forward`.
    """

    def __init__(
        self, module: nn.Module, kind: Kind, restore: Callable[[type[nn.Module], Kind], nn.Module]
    ) -> None:
        self.module, self.kind, self._restore = module, kind, restore
        self._method = type(module).forward
        # A pickle may hold a kind that no longer applies to the class.
        self._function = implementation(type(module), kind) or self._method

    def __call__(self, *arguments: object, **keywords: object) -> object:
        module = self.module
        # A compiler does better with PyTorch's own operators, and normkit's back end finds them.
        if _is_compiling() or type(module).forward is not self._method:
            return type(module).forward(module, *arguments, **keywords)
        try:
            return self._function(module, *arguments, **keywords)
        except norms.ARGUMENT_ERRORS:
            if self.kind != "norm":
                raise
            return self._method(module, *arguments, **keywords)

    @property
    def __wrapped__(self) -> types.MethodType:
        return types.MethodType(type(self.module).forward, self.module)

    @property
    def __code__(self) -> types.CodeType:
        """Returns the code of the class's `forward`, which `torch.export` reads."""
        return type(self.module).forward.__code__

    @property
    def plain_norm(self) -> bool:
        """Returns whether it computes what PyTorch's module does, and so can take an activation."""
        return self.kind == "norm" and type(self.module).forward is self._method

    def install(self) -> None:
        """Puts itself into the module, unless a `forward` there does not end in the class's."""
        own = vars(self.module)
        places = [name for name in _PLACES if name in own and own[name] == self.__wrapped__]
        if places or "forward" not in own:
            own.update(dict.fromkeys(places or ["forward"], self))
            own.update(
                zip(_HELPERS, (self._reduce, self._refuse_script, self._replicate), strict=True)
            )

    def _reduce(self, _: int) -> tuple[object, ...]:
        """Serves as the module's `__reduce_ex__`, so that a copy gets a `forward` of its own."""
        state = self.module.__getstate__()
        mine = [name for name, value in state.items() if name in _HELPERS or value is self]
        kept = {name: value for name, value in state.items() if name not in mine}
        if "_old_forward" in mine:
            kept["_old_forward"] = self
        return self._restore, (type(self.module), self.kind), kept

    def __reduce__(self) -> tuple[object, ...]:
        return Forward, (self.module, self.kind, self._restore)

    def _replicate(self) -> nn.Module:
        """Copies the module for DataParallel, and gives the replica a `forward` of its own."""
        replica = getattr(type(self.module), _private.REPLICATE)(self.module)
        remove(replica)
        Forward(replica, self.kind, self._restore).install()
        return replica

    def _refuse_script(self) -> NoReturn:
        raise RuntimeError(
            f"TorchScript cannot compile a patched {type(self.module).__name__}: "
            "call normkit.torch.unpatch(model) first, or use torch.export"
        )


def installed(module: nn.Module) -> Forward | None:
    """Returns the module's `Forward`, even if another `forward` has been wrapped around it."""
    return getattr(vars(module).get(_HELPERS[0]), "__self__", None)


def remove(module: nn.Module) -> bool:
    """Takes a `Forward` out of the module, and returns whether the module was converted."""
    own, was_converted = vars(module), isinstance(installed(module), Forward)
    if was_converted:
        for name in _HELPERS:
            del own[name]
    if isinstance(own.get("_old_forward"), Forward):
        own["_old_forward"] = types.MethodType(type(module).forward, module)
    if isinstance(own.get("forward"), Forward):
        del own["forward"]
    return was_converted
