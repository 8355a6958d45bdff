"""Words the fix by hand of a repair, in the terms of the program that needed it."""
