"""A Triton driver without a card. The real JIT compiles for it, and its launches do nothing."""

import gc
import sys
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from normkit import _devices
from normkit._core import dispatch
from normkit._devices import self_check
from normkit.torch import _private
from normkit.torch._kernels import planning


class Driver:
    def __init__(self, arch=90):
        self.target, self.device = GPUTarget("cuda", arch, 32), 0
        self.launches, self.loaded, self.unloaded, self.spills = [], [], [], []
        properties = {"max_shared_mem": 99 << 10}
        self.utils = SimpleNamespace(
            load_binary=self._load,
            unload_module=self.unloaded.append,
            get_device_properties=lambda device: properties,
        )

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return 0

    def _load(self, name, code, shared, device):
        self.loaded.append(name)
        return "module", name, 32, self.spills.pop() if self.spills else 0, 1024

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, name, *rest):
            self.launches.append((name, x, stream, source, rest[4:]))

        return launch


def forget_kernels():
    for name, module in list(sys.modules.items()):
        if name.startswith("normkit._gpu.kernels."):
            for kernel in vars(module).values():
                if type(kernel) is triton.JITFunction:
                    kernel.device_caches.clear()


def forget():
    """As in a new process."""
    dispatch.clear()
    _devices.faults.clear()
    _devices._why_triton_fails.cache_clear()
    self_check._checked.clear()
    forget_kernels()


def installed(monkeypatch):
    """The body of a fixture."""
    monkeypatch.setattr(planning, "INTERPRETED", True)
    monkeypatch.setattr(_private, "current_stream", lambda index: 700 + index)
    monkeypatch.setattr(triton.runtime.driver, "_active", None)
    triton.runtime.driver.set_active(active := Driver())
    forget()
    yield active
    forget()
    if len(active.loaded) > len(active.unloaded):
        gc.collect()  # A kernel that dies asks the active driver to unload it.
