"""`cli` parses the `normkit` command, and `info`, `check`, `warm` and `bench` carry it out.

This is the top layer. It may import any other part of the package, and only `__main__` imports it.
"""
