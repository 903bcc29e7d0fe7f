"""Triton kernels. They check nothing. `T` is a `Tiling`; capitals mark compile-time arguments.

`c` holds channel numbers, and `sample_channel` the matching offsets in an (N, C) array.
`FORMULAS` evaluates the expressions around the norm on `operands`: see `_gpu/formulas.py`.
"""
