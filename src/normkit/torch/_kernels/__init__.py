"""From tensors to kernels: routes, planning, memory, autograd and custom operators."""
