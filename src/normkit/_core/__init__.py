"""Every layer shares these slots, shapes, expressions and problems, the cache and the call."""
