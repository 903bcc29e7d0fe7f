"""Computes the norms with statistics for each position, such as layer norm and RMS norm.

    x_hat = (h − mean) · rstd,  y = after(x_hat),  where h = before(x)
    dh = rstd · (g − mean(g) − x_hat · mean(g · x_hat)),  where g is the gradient of x_hat

Without `centered`, mean and mean(g) are zero. With `clamped`, rstd is 1 / max(‖h‖, eps).
Statistics vary along one side of a tile and parameters along the other, so nothing is hoisted
into coefficients. `job.statistics` has two planes of (sample, group, position): the mean, or
without one the sum of squares, and rstd.
"""
