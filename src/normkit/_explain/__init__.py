"""Times calls in turn and prints the tables, for `explain` in both PyTorch and Paddle."""
