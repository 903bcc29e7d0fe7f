"""Lets any callable run, and then puts every module that it used back as it was."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

_Container = dict[object, object] | list[object] | set[object]


class _ModuleState(NamedTuple):
    cls: type[nn.Module]
    attributes: dict[str, object]
    contents: dict[str, _Container]  # shallow copies of the attributes that are containers


class _TensorState(NamedTuple):
    value: Tensor
    gradient: Tensor | None


class Snapshots:
    def __init__(self) -> None:
        self.modules: dict[nn.Module, _ModuleState] = {}
        self.roots: list[nn.Module] = []
        self._tensors: dict[Tensor, _TensorState] = {}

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
        self.modules[module] = _ModuleState(type(module), own, contents)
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
        for module, state in self.modules.items():
            object.__setattr__(module, "__class__", state.cls)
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
    """`first_run` shows which modules a function uses. Random generators are restored too."""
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
