"""Tools that look at a whole model."""
