"""What the patches share that needs torch. Only a fix.py imports from here."""
