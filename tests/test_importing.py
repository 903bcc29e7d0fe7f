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
