"""Kernels, as serial Numba functions `kernel(job, step, task)`. They check nothing."""
