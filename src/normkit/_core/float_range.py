"""Where float32 arithmetic is safe. Outside, kernels and formulas take a slower way."""

SMALLEST_SPREAD, LARGEST_SPREAD = 2.0**-40, 2.0**32
"""Of a standard deviation or a norm. Its square, and that of its inverse, leave room for a
gradient as a further factor. The usual eps of `normalize`, 1e-12, is inside."""
