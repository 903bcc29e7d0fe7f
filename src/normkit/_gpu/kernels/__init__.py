"""Triton kernels. They check nothing. `T` is a `Tiling`; capitals mark compile-time arguments."""
