"""What every layer shares: slots, shapes, expressions, problems, the cache and the call."""
