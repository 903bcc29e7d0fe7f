"""A Triton driver without a card. The real JIT compiles for it, and its launches do nothing."""

from types import SimpleNamespace

from triton.backends.compiler import GPUTarget


class Driver:
    def __init__(self, arch=90):
        self.target, self.device = GPUTarget("cuda", arch, 32), 0
        self.launches, self.loaded, self.spills = [], [], []
        properties = {"max_shared_mem": 99 << 10}
        self.utils = SimpleNamespace(
            load_binary=self._load, get_device_properties=lambda device: properties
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
