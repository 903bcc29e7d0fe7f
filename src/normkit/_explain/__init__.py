"""What `explain` needs in both PyTorch and Paddle: interleaved timing, and the tables."""
