"""Pickles of format 1 name this module."""

from normkit._ops.parts import GroupStatistics

__all__ = ["GroupStatistics"]
