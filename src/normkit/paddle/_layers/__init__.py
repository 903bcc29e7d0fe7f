"""Layers, and the hooks that compute a layer's weight."""
