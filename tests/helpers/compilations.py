"""A program that prints how many units of machine code it had to compile."""

COUNT_COMPILATIONS = """
    import numpy as np, normkit.numpy as nk
    from normkit._cpu import compiler
    compiled, optimized = [], compiler.optimized
    compiler.optimized = lambda unit: compiled.append(unit) or optimized(unit)
    for length in 99, 5001:
        x = np.arange(8 * length, dtype="f").reshape(2, 4, length)
        y, pullback = nk.group_norm_vjp(x, 2)
        pullback(y)
        assert abs(y.std() - 1) < 1e-3
    print(len(compiled))
"""


# The driver, and each pass's control code and sweeps. The second shape adds none.
UNITS = 14
