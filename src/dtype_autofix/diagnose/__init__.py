"""Watches every operator of a process that `dtype-autofix diagnose` has started. No other process imports this."""
