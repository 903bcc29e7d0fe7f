"""Runs the kernels' tests under Triton's interpreter, in shares that workers can take apart."""

import pytest

SELECTIONS = {"quick": "not slow and not huge", "slow": "slow", "huge": "huge"}


def shares_of(selection, count, marks=()):
    return [pytest.param(selection, share, count, marks=marks) for share in range(count)]


@pytest.mark.parametrize(
    ("selection", "share", "count"),
    [
        *shares_of("quick", 1),
        *shares_of("slow", 4, pytest.mark.slow),
        *shares_of("huge", 8, pytest.mark.huge),
    ],
)
def test_the_kernels_pass_under_the_interpreter(selection, share, count, python):
    code = f"""
        import inner_pytest
        files = "gpu/test_kernels.py", "gpu/test_expressions.py"
        arguments = *files, "-m", "{SELECTIONS[selection]}"
        inner_pytest.run(*arguments, share={share}, shares={count})
    """
    assert " passed" in python(code, NORMKIT_BACKEND="triton", TRITON_INTERPRET=1)
