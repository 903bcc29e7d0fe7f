"""`normkit bench`: workloads, contenders, timing and the report."""
