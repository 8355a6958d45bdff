"""Finds the page for an error, and prints it after the traceback."""
