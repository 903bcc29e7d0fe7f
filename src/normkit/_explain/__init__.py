"""What `explain` needs in every framework: timing in turns, and its tables."""
