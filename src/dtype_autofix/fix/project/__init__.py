"""What the source of the user's project says about the callers and the paths that did not run."""
