"""Lets any callable run, and then puts every module that it used back as it was."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from normkit.torch import _private

_Container = dict[object, object] | list[object] | set[object]


class _ModuleState(NamedTuple):
    attributes: dict[str, object]
    contents: dict[str, _Container]
    """These are shallow copies of the attributes that are containers."""


class _TensorState(NamedTuple):
    value: Tensor
    gradient: Tensor | None


class Snapshots:
    """The states of some modules and their tensors. `roots` are the outermost modules."""

    def __init__(self) -> None:
        self.modules: dict[nn.Module, _ModuleState] = {}
        self.roots: list[nn.Module] = []
        self.called: Counter[nn.Module] = Counter()
        """This counts each module's calls from outside any other module."""
        self._depth = 0
        self._tensors: dict[Tensor, _TensorState] = {}
        self._classes: list[tuple[object, type]] = []
        """A lazy module's first call changes its class, and `patch` that of a weight hook."""

    def enter(self, module: nn.Module, *_: object) -> None:
        if self._depth == 0:
            self.called[module] += 1
        self._depth += 1
        self.take(module)

    def leave(self, *_: object) -> None:
        self._depth -= 1

    def take(self, root: nn.Module) -> None:
        if root not in self.modules:
            within = list(root.modules())
            self.roots = [each for each in self.roots if each not in within] + [root]
            for module in within:
                if module not in self.modules and not isinstance(module, torch.jit.ScriptModule):
                    self._take(module)

    def _take(self, module: nn.Module) -> None:
        own = dict(vars(module))
        contents = {
            name: copy.copy(each)
            for name, each in own.items()
            if isinstance(each, dict | list | set)
        }
        self.modules[module] = _ModuleState(own, contents)
        self._classes += [(each, type(each)) for each in (module, *_private.pre_hooks(module))]
        for name, tensor in _own_tensors(module):
            if nn.parameter.is_lazy(tensor):  # The first call would fill this very object.
                lazy: Callable[..., Tensor] = type(tensor)
                setattr(module, name, lazy(tensor.requires_grad, tensor.device, tensor.dtype))
            elif tensor not in self._tensors:
                self._tensors[tensor] = _TensorState(
                    tensor.detach().clone(),
                    tensor.grad if tensor.is_leaf else None,
                )
                if tensor.is_leaf:
                    tensor.grad = None

    def restore(self) -> None:
        for instance, cls in self._classes:
            if type(instance) is not cls:
                object.__setattr__(instance, "__class__", cls)
        for module, state in self.modules.items():
            _refill(vars(module), state.attributes)
            for name, contents in state.contents.items():
                _refill(state.attributes[name], contents)
        for tensor, (value, gradient) in self._tensors.items():
            if not tensor.is_meta and not torch.equal(tensor, value):
                tensor.data.copy_(value)
            if tensor.is_leaf:
                tensor.grad = gradient


def _own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def _refill(container: object, contents: Iterable[object]) -> None:
    assert isinstance(container, dict | list | set)
    container.clear()
    if isinstance(container, list):
        container.extend(contents)
    else:
        container.update(contents)  # type: ignore[arg-type]


@contextmanager
def left_as_found(model: object, first_run: Callable[[], object]) -> Iterator[Snapshots]:
    """Restores the model's modules, and the random generators, when the context ends.

    `first_run` is called at once, and shows which modules a plain function uses.
    """
    snapshots, owner = Snapshots(), getattr(model, "__self__", model)
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            if isinstance(owner, nn.Module):
                snapshots.take(owner)
            with (
                nn.modules.module.register_module_forward_pre_hook(snapshots.enter),
                nn.modules.module.register_module_forward_hook(snapshots.leave, always_call=True),
            ):
                first_run()
            yield snapshots
    finally:
        snapshots.restore()


_ABSENT = object()
_Entries = dict[tuple[nn.Module, str], object]


class _Held(NamedTuple):
    """`Module.to` gives a parameter new data, and replaces a buffer."""

    tensor: Tensor
    data: Tensor


class Change:
    """What some code does to the attributes of modules and to the layout of their tensors."""

    def __init__(self) -> None:
        self._before: _Entries = {}
        self._after: _Entries = {}

    @contextmanager
    def recording(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        before = _entries(modules)
        try:
            yield
        finally:
            after = _entries(modules).items()
            self._after = {key: new for key, new in after if _differ(before.get(key), new)}
            self._before = {key: before.get(key, _ABSENT) for key in self._after}

    def undo(self) -> None:
        _assign(self._before)

    def redo(self) -> None:
        _assign(self._after)


def _entries(modules: Iterable[nn.Module]) -> _Entries:
    found: _Entries = {}
    for module in modules:
        found |= {(module, name): each for name, each in vars(module).items()}
        tensors = [(n, t) for n, t in _own_tensors(module) if not nn.parameter.is_lazy(t)]
        found |= {(module, n): _Held(t, t.data) for n, t in tensors if t.layout == torch.strided}
    return found


def _differ(old: object, new: object) -> bool:
    if isinstance(old, _Held) and isinstance(new, _Held):
        return old.data.stride() != new.data.stride()
    return old is not new


def _assign(entries: _Entries) -> None:
    for (module, name), value in entries.items():
        if isinstance(value, _Held):
            value.tensor.data = value.data
            setattr(module, name, value.tensor)
        elif value is _ABSENT:
            vars(module).pop(name, None)
        else:
            vars(module)[name] = value
