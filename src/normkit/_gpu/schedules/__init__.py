"""Turns each kind of problem into a schedule. Nothing here compiles or runs."""
