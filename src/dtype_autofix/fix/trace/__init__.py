"""The part of `fix` that runs inside the program: it follows dtypes from call to call, and tries casts."""
