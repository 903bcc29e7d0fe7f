"""What Numba needs to translate a kernel's control code, and the driver that runs it."""
