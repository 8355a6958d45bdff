"""Gives half-precision values a float32 shadow. Only `dtype-autofix diagnose --precision` imports this."""
