"""Reads the running program: its stack, its layers, and the source of the statement that made a call."""
