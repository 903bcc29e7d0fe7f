"""Lets any callable run, and then puts every module that it used back as it was."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_CONTAINERS = dict, list, set


class Snapshots:
    def __init__(self) -> None:
        self.modules: dict[nn.Module, tuple[Any, dict[str, Any], list[tuple[Any, Any]]]] = {}
        self.roots: list[nn.Module] = []
        self._tensors: dict[Tensor, tuple[Tensor, Any]] = {}

    def take(self, root: nn.Module, *_: Any) -> None:
        if root not in self.modules:
            self.roots.append(root)
            for module in root.modules():
                if module not in self.modules and not isinstance(module, torch.jit.ScriptModule):
                    self._take(module)

    def _take(self, module: nn.Module) -> None:
        own = dict(vars(module))
        contents = [
            (each, copy.copy(each)) for each in own.values() if isinstance(each, _CONTAINERS)
        ]
        self.modules[module] = type(module), own, contents
        for name, tensor in (
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
        ):
            if nn.parameter.is_lazy(tensor):  # The first call would fill this very object.
                lazy: Any = type(tensor)
                setattr(module, name, lazy(tensor.requires_grad, tensor.device, tensor.dtype))
            elif tensor not in self._tensors:
                self._tensors[tensor] = (
                    tensor.detach().clone(),
                    tensor.grad if tensor.is_leaf else None,
                )
                if tensor.is_leaf:
                    tensor.grad = None

    def restore(self) -> None:
        for module, (cls, own, contents) in self.modules.items():
            object.__setattr__(module, "__class__", cls)
            for container, held in [(vars(module), own), *contents]:
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(held)
        for tensor, (value, gradient) in self._tensors.items():
            if not tensor.is_meta and not torch.equal(tensor, value):
                tensor.data.copy_(value)
            if tensor.is_leaf:
                tensor.grad = gradient


@contextmanager
def left_as_found(model: Any, first_run: Callable[[], Any]) -> Iterator[Snapshots]:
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
