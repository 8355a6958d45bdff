"""Turns records into a report, and into sentences."""
