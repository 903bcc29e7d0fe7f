"""Runs kernels on PyTorch's tensors: routes, planning, memory, autograd and custom operators."""
