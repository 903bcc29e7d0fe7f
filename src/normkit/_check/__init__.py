"""`normkit check`."""
