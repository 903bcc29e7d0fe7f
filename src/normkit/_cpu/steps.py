"""What a launch can ask of a kernel. These are flags, so that one task can do several steps."""

REDUCE = 1
"""Sum over one block, into partial sums."""
MERGE = 2
"""Combine each group's partial sums, in float64 and in a fixed order."""
APPLY = 4
"""Write one block of the result, or of the input's gradient."""
FUSED = REDUCE | MERGE | APPLY
"""All three on a block of whole groups, which stays in cache in between."""

CHANNEL_TOTALS, SAMPLE_CHANNEL_TOTALS, POSITION_TOTALS = 8, 16, 32
"""Add up the partial sums for the arrays of one role."""
TOTALS = CHANNEL_TOTALS | SAMPLE_CHANNEL_TOTALS | POSITION_TOTALS
RUNNING = 64
"""Read or update the running statistics."""
