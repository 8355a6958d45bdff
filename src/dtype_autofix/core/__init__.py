"""Which patches exist, which apply here, and the events that they publish. It imports no torch and prints nothing."""
