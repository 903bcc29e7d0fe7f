"""Computes group, instance and batch norm in three steps: reduce blocks, merge them, and apply.

    x_hat = (h + offset − mean) · rstd,  rstd = 1 / sqrt(variance + eps)
    z = x_hat · factor + addend          what is hoisted, such as weight, bias and modulation
    y = late(z)                          the rest, such as a shortcut and an activation

h is x, or an expression of it. The expressions call z `normalized`.

A pool is the `job.pool` samples that share statistics: all of them in batch norm, and otherwise
one. `job.statistics` holds (mean, variance) for each group of each pool. A fused task takes its
band of channels from every sample of a pool.
"""
