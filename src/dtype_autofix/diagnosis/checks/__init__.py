"""The checks of `diagnose`, one class for each kind of finding. runner.py calls them."""
