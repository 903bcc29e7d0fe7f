"""Lets any callable run, and then puts every module that it used back as it was."""

import copy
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
        self._tensors: dict[Tensor, _TensorState] = {}
        self._classes: list[tuple[object, type]] = []
        """A lazy module's first call changes its class, and `patch` that of a weight hook."""

    def take(self, root: nn.Module, *_: object) -> None:
        if root not in self.modules:
            self.roots.append(root)
            for module in root.modules():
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
        for name, tensor in (
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
        ):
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
            with nn.modules.module.register_module_forward_pre_hook(snapshots.take):
                first_run()
            yield snapshots
    finally:
        snapshots.restore()
