"""Runs kernels on Paddle's tensors, with the planning, memory and autograd that this takes."""
