"""What every layer shares: slots, folds, chains, problems, the cache and the call."""
