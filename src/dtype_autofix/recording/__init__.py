"""What `diagnose` and `fix` share: the session that owns a run, and the records that it leaves."""
