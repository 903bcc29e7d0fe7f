"""From tensors to kernels: planning, memory and autograd."""
