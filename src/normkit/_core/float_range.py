"""Says where float32 arithmetic is safe. Outside that range, kernels and formulas go slower."""

SMALLEST_SPREAD, LARGEST_SPREAD = 2.0**-40, 2.0**32
"""Float32 serves a standard deviation or a norm between these limits. Its square, and that of its
inverse, leave room for a gradient as a further factor. The usual eps of `normalize`, 1e-12, is
inside."""
