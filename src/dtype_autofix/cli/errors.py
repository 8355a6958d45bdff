"""The error of a command that is the user's to mend."""


class UsageError(Exception):
    """Its message is printed, and the exit status is 2."""
