"""`normkit check`: results against the float64 reference, on the user's own hardware."""
