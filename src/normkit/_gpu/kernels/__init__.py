"""Triton kernels. They check nothing. `T` is a `Tiling`; capitals mark compile-time arguments.

`CHAIN`, `arrays` and `number` are the steps around the norm: see `_gpu/chains.py`.
"""
