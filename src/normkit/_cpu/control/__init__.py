"""This package translates a kernel's control code with Numba, and has the driver that runs it."""
