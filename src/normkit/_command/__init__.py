"""The `normkit` command: `cli` parses it, and `info`, `check`, `warm` and `bench` carry it out.

It is the top layer. It may import any other part of the package, and only `__main__` imports it.
"""
