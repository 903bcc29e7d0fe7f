"""Normalizes a tensor that comes in parts: one after another, on ranks, or as a DTensor."""
