"""Dtype faults that no patch repairs. Each folder holds a page and the advice that leads to it."""
