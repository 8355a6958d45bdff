"""The `fix` command: where each edit goes, the files, and the proof. `watch/` runs inside the user's processes."""
