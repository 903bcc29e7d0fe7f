"""Holds the Triton kernels, which check nothing.

`T` is a `Tiling`, and capitals mark compile-time arguments.

`c` holds channel numbers, and `sample_channel` the matching offsets in an (N, C) array.
`FORMULAS` evaluates the expressions around the norm on `operands`: see `_gpu/formulas.py`.
"""
