"""Gets a rule to the call that it is about: one wrapper for each target, and one guard around every rule."""
