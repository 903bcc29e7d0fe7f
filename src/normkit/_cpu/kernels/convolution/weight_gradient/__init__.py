"""The gradients of a convolution's weight and bias.

The forward pass is y = for_outputs · ((for_filters · weight) ∘ (for_inputs · x)), and so

    dweight = for_filtersᵀ · Σ (for_outputsᵀ · dy) ∘ (for_inputs · x)

where the sum runs over all tiles. A task of `control.py` takes its tiles a block at a time:

1. `upstream.py` transforms the block's dy, and sums it for the bias.
2. The forward pass's `gathering.py` evaluates `before` again, for a slab of input channels.
3. `product.py` sums over the tiles at each point, transforms back, and adds to a partial sum.

`merging.py` then adds up the partial sums in a fixed order, and stores them as the weight lies.
"""
