"""`diagnose --precision`: a float32 shadow of each half-precision value, and the drift between the two."""
