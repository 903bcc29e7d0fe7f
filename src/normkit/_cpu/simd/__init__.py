"""This package has formulas on vectors, and the loops that sweep them over a tile.

A formula is a Python function of `Vector`s. It runs while code is generated, and leaves LLVM
vector instructions behind. Dtypes, vector widths and tails never show in it.
"""
