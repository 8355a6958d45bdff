"""The subscribers to core's events: notices, counts and the log."""
