"""The last step of a backward pass with a weight and a bias."""

from normkit._cpu.simd.inlining import inline
from normkit._cpu.simd.job import Job

BAND = 256
"""The channels that one task takes."""


@inline
def sum_parameter_gradients(job: Job, task: int) -> None:
    """Add up the rows of partial sums."""
    first = task * BAND
    end = min(first + BAND, job.channels)
    sums, products = job.sums, job.products
    for row in range(1, job.partial_rows):
        for c in range(first, end):
            sums[c] += sums[row * job.partial_stride + c]
            products[c] += products[row * job.partial_stride + c]
    if job.dbias:
        for c in range(first, end):
            job.dbias[c] = sums[c]
    if job.dweight:
        for c in range(first, end):
            job.dweight[c] = products[c]
