"""Importing normkit loads little, and changes nothing in a framework."""

import pytest


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("normkit", "numba numpy torch paddle triton"),
        ("normkit.numpy", "torch paddle triton"),
        ("normkit.paddle", "torch triton"),
        ("normkit.torch", "paddle triton numba"),
    ],
)
def test_imports_are_light(python, module, absent):
    assert (
        python(f"import sys, {module}; print(set({absent.split()}) & set(sys.modules))") == "set()"
    )


def test_importing_normkit_changes_nothing_in_paddle(python):
    python("""
        import sys, paddle, paddle.nn.functional
        def state():
            modules = [m for name, m in list(sys.modules.items()) if name.startswith("paddle")]
            classes = [c for m in modules for c in vars(m).values() if isinstance(c, type)]
            return {(id(o), k): v for o in modules + classes for k, v in vars(o).items()}
        before = state()
        import normkit.paddle
        after = state()
        assert not [key for key, value in before.items() if after[key] is not value]
    """)


@pytest.mark.slow
@pytest.mark.parametrize("earlier", ["sys", "torch"])
def test_pytorch_is_itself_after_paddles_first_call_on_a_gpu(earlier, python):
    """The card is a stand-in that is too old, so the call ends once Triton has asked about it."""
    python(f"""
        import {earlier}, contextlib, importlib, sys, paddle
        from types import SimpleNamespace
        from unittest import mock
        from normkit import _devices
        from normkit.paddle._kernels import memory, planning

        class Card(memory.PaddleGpuMemory):
            __init__, on_device = object.__init__, contextlib.nullcontext

        def create_driver():
            from triton.backends.driver import GPUDriver
            GPUDriver.__init__(driver)
            return driver

        driver = SimpleNamespace(get_current_target=lambda: mock.Mock(backend="cuda", arch=75))
        importlib.import_module("triton.runtime.driver")._create_driver = create_driver
        planning.BACKEND, planning.memory_of = "triton", lambda index: Card()
        x = mock.Mock(**{{"place.is_cpu_place.return_value": False}})
        hooks, before = list(sys.meta_path), sys.modules.get("torch")
        assert planning.bind(None, {{"x": x}}, "float32", False) is None
        assert "capability is 7.5" in str(_devices.faults)
        assert sys.meta_path == hooks and sys.modules.get("torch") is before
        assert driver.get_current_device is paddle.cuda.current_device
        import torch
        assert torch.Tensor is not paddle.Tensor
    """)
