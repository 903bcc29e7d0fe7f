"""The convolution, by Winograd's transforms or directly, and the transform of its weights.

A task of `forward.py` takes its tiles a block at a time:

1. `gathering.py` evaluates `before` on a strip of the input, pads it, and transforms its tiles.
2. `product.py` multiplies the block by the transformed weights, once for each point.
3. `scattering.py` transforms back, evaluates `after`, stores the result, and sums it for a norm.

A depthwise layer has `depthwise.py` in the place of the transforms and the product.
`filters.py` makes the transformed weights, and `statistics.py` prepares and finishes the norms.
"""
