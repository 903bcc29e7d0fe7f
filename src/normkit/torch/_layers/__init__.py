"""Modules, and the forward passes that they share with `patch`."""
