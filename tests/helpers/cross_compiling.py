"""A pytest plugin for an emulated processor, where compiling is too slow. The host does it.

`.ci/arm` loads it. The emulated process sends each variant to this file, run by the host's Python,
which puts the code in the kernel cache that the two share.
"""

import functools
import gc
import pickle
import subprocess
import sys
import threading

import other_targets


def pytest_addoption(parser):
    parser.addoption("--host-python", required=True, help="with the same normkit and Numba")
    parser.addoption("--apple", action="store_true", help="run the code for Apple silicon")


def pytest_configure(config):
    if config.getoption("apple"):
        other_targets.compile_for(other_targets.APPLE)
        other_targets.link_foreign_names()
    from normkit._cpu import compiler, target

    command = [
        config.getoption("host_python"),
        __file__,
        target.TRIPLE,
        target.CPU,
        target.FEATURES,
    ]
    host = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    config.add_cleanup(host.communicate)
    addresses, sending = compiler.addresses, threading.Lock()

    @functools.cache
    def compiled_by_host(variant):
        with sending:
            # A kernel holds functions that Numba has registered, so it goes by its name.
            pickle.dump(variant._replace(kernel=variant.kernel.name), host.stdin)
            host.stdin.flush()
            assert host.stdout.readline().decode().strip() == str(compiler.cache.folder())
        return addresses(variant)

    compiler.addresses = compiled_by_host


def _serve(target):
    other_targets.compile_for(target)
    from normkit._cpu import cache, compiler
    from normkit._cpu.run import Kernel

    kernels = {each.name: each for each in gc.get_objects() if type(each) is Kernel}
    while sys.stdin.buffer.peek():
        variant = pickle.load(sys.stdin.buffer)
        for unit in filter(None, compiler.units(variant._replace(kernel=kernels[variant.kernel]))):
            compiler.store(unit)
        print(cache.folder(), flush=True)


if __name__ == "__main__":
    _serve(other_targets.Target(*sys.argv[1:]))
