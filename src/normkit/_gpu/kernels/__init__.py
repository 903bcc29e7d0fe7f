"""Triton kernels. They check nothing. `T` is a `Tiling`; capitals mark compile-time arguments.

`c` holds channel numbers, and `sample_channel` the matching offsets in an (N, C) array.
`FORMULAS`, `arrays` and `numbers` are the expressions around the norm: see `_gpu/formulas.py`.
"""
