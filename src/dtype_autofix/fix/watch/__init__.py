"""Runs inside each process of the command, and records its faults and the ways by which their dtypes came."""
