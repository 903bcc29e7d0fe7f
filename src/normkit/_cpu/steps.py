"""A launch asks these steps of a kernel. They are flags, so that one task can do several."""

REDUCE = 1
"""A task sums over one block, into partial sums."""
MERGE = 2
"""A task combines each group's partial sums, in float64 and in a fixed order."""
APPLY = 4
"""A task writes one block of the result, or of the input's gradient."""
FUSED = REDUCE | MERGE | APPLY
"""A task does all three steps on a block of whole groups, which stays in cache in between."""

CHANNEL_TOTALS, SAMPLE_CHANNEL_TOTALS, POSITION_TOTALS = 8, 16, 32
"""A task adds up the partial sums for the arrays of one role."""
SUBTOTALS = 512
"""A task adds up some adjacent rows of partial sums for the channels, before `CHANNEL_TOTALS`."""
TOTALS = SUBTOTALS | CHANNEL_TOTALS | SAMPLE_CHANNEL_TOTALS | POSITION_TOTALS
RUNNING = 64
"""A task reads or updates the running statistics."""
PREPARE, CONVOLVE = 128, 256
"""A convolution's task finds the coefficients of a norm, or does the main work with them."""
