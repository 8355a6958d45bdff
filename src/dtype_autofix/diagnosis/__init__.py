"""The part of `diagnose` that runs inside the program: a dispatch mode, and the checks of each operator."""
