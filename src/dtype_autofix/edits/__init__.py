"""Works out the edit that would do a repair by hand. Notices and the `fix` command are both written from it."""
